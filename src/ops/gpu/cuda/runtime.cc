// Uses only calls whose symbols are the same in CUDA 12 and 13, since the headers may be of another version than the
// runtime that libtorch brings.
#include <c10/core/DeviceType.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include "base/error.h"
#include "base/quantity.h"
#include "ops/gpu/cuda_driver.h"
#include "ops/gpu/errors.h"

namespace shardtune::ops::gpu {
namespace {

// Any call may also return the error of a kernel before it.
void check(cudaError_t status, std::optional<int> index = std::nullopt) {
  if (status != cudaSuccess)
    throw_library_error(fmt::format("CUDA error: {} (see nvidia-smi)", cudaGetErrorString(status)), index);
}

bool is_ready(cudaError_t status) {
  if (status == cudaErrorNotReady) {
    cudaGetLastError();  // Or ATen might take it for the error of this thread's next launch.
    return false;
  }
  check(status);
  return true;
}

int compute_capability(int index) {
  int major = 0;
  int minor = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index), index);
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index), index);
  return 10 * major + minor;
}

// PyTorch's wheels for CUDA 13 have no kernels for GPUs before Turing.
void require_kernels_for(int index) {
  int runtime = 0;
  check(cudaRuntimeGetVersion(&runtime), index);
  if (runtime < 13000 || compute_capability(index) >= 75) return;
  throw RunError("GPU {} is older than CUDA 13 supports; leave it out of CUDA_VISIBLE_DEVICES", index);
}

int8_t device_type() { return static_cast<int8_t>(c10::DeviceType::CUDA); }

int count() {
  int found = 0;
  const cudaError_t status = cudaGetDeviceCount(&found);
  if (status == cudaSuccess && found > 0) {
    for (int index = 0; index < found; ++index) require_kernels_for(index);
    return found;
  }
  if (status == cudaErrorInsufficientDriver) {
    throw RunError(
        "the NVIDIA driver is too old for this PyTorch's CUDA; update it, or install the same PyTorch for an earlier "
        "CUDA");
  }
  throw RunError("CUDA finds no GPU ({}); see nvidia-smi and CUDA_VISIBLE_DEVICES", cudaGetErrorString(status));
}

bool has_bf16(int index) {
  constexpr int kAmpere = 80;
  return compute_capability(index) >= kAmpere;
}

struct GpuMemory {
  size_t free = 0;
  size_t total = 0;
};

GpuMemory memory_of(int index) {
  GpuMemory memory;
  check(cudaSetDevice(index), index);
  check(cudaMemGetInfo(&memory.free, &memory.total), index);
  return memory;
}

int64_t free_bytes(int index) { return static_cast<int64_t>(memory_of(index).free); }

int64_t used_bytes(int index) {
  const GpuMemory memory = memory_of(index);
  return static_cast<int64_t>(memory.total - memory.free);
}

void make_current(int index) { check(cudaSetDevice(index), index); }
void* current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

std::shared_ptr<void> record_if_busy(void* stream) {
  if (is_ready(cudaStreamQuery(static_cast<cudaStream_t>(stream)))) return nullptr;
  cudaEvent_t created = nullptr;
  check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming));
  std::shared_ptr<void> event(created, cudaEventDestroy);
  check(cudaEventRecord(created, static_cast<cudaStream_t>(stream)));
  return event;
}

bool is_done(void* event) { return is_ready(cudaEventQuery(static_cast<cudaEvent_t>(event))); }

void pin(std::span<std::byte> memory) {
  const cudaError_t status = cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable);
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const bool is_the_hosts = status == cudaErrorMemoryAllocation || status == cudaErrorInvalidValue ||
                            status == cudaErrorOperatingSystem || status == cudaErrorNotSupported;
  if (!is_the_hosts) check(status);
  throw RunError("cannot pin {} of host memory: {}; free some, or use parallel.offload=disk",
                 format_bytes(std::ssize(memory)), cudaGetErrorString(status));
}

void unpin(std::byte* start) noexcept { cudaHostUnregister(start); }

}  // namespace

const CudaDriver shardtune_cuda_driver = {device_type,    count,      has_bf16,     compute_capability,
                                          free_bytes,     used_bytes, make_current, current_stream,
                                          record_if_busy, is_done,    pin,          unpin};

}  // namespace shardtune::ops::gpu
