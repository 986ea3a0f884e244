#pragma once

#include <optional>
#include <string>

// Loading libtorch takes a third of a second and as much memory as the rest of the program, and a run on one CPU rank
// or a look at the data never calls it. So every source that includes it is built into libshardtune_torch.so, which
// is loaded when it is first needed. What calls CUDA or NCCL is in libshardtune_cuda.so, which is loaded with it if it
// can work. All of these throw InputError if a wheel meets the wrong PyTorch.
namespace shardtune::torch_library {

// Any thread may call it, any number of times. Before a fork, it spares each child the time. Throws RunError.
void load();
bool is_loaded();

// Loads it, and finds what it defines as extern "C".
const void* find(const char* symbol);

// Neither starts the driver, which would not survive a fork.
bool has_nvidia_driver();
std::optional<std::string> why_no_cuda();

// Like `find`, in libshardtune_cuda.so. Throws RunError if there is no CUDA.
const void* find_for_cuda(const char* symbol);

}  // namespace shardtune::torch_library
