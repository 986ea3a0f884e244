#include "ops/torch_backend.h"

#include <omp.h>

#include <atomic>

#include "base/torch_library.h"
#include "ops/tuned/parallel.h"

namespace shardtune::ops {
namespace {

std::atomic<int> wanted_threads = 0;  // 0 leaves it to OpenMP.
std::optional<int> own_gpu;

// libtorch, oneDNN and the vector kernels share one OpenMP runtime, in which each thread has its own count.
void set_own_threads(int count) { omp_set_num_threads(count); }

const torch_backend::Table& backend() {
  static const auto* const table = [] {
    const auto* const found = static_cast<const torch_backend::Table*>(torch_library::find("shardtune_ops_backend"));
    if (wanted_threads > 0) found->set_threads(wanted_threads);
    return found;
  }();
  return *table;
}

}  // namespace

std::unique_ptr<Kernels> make_portable_kernels() { return backend().make_portable_kernels(); }

void set_threads(int count) {
  wanted_threads = count;
  set_own_threads(count);
  if (torch_library::is_loaded()) backend().set_threads(count);
}

void run_kernels_on_this_thread_only() {
  if (torch_library::is_loaded()) backend().settle_this_thread();
  set_own_threads(1);
}

void run_libraries_on_one_thread() {
  tuned::keep_own_threads();
  set_threads(1);
}

void select_gpu(int index) {
  backend().start_gpu(index);
  own_gpu = index;
}

std::optional<int> selected_gpu() { return own_gpu; }

std::unique_ptr<Kernels> make_gpu_kernels(GpuForms forms) {
  if (!own_gpu) select_gpu(0);
  return backend().make_gpu_kernels(own_gpu.value_or(0), forms);
}

}  // namespace shardtune::ops
