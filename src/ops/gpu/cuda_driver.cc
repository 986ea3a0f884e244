#include "ops/gpu/cuda_driver.h"

#include "base/torch_library.h"

namespace shardtune::ops::gpu::driver {
namespace {

const CudaDriver& cuda() {
  static const auto* const table =
      static_cast<const CudaDriver*>(torch_library::find_for_cuda("shardtune_cuda_driver"));
  return *table;
}

}  // namespace

int8_t device_type() { return cuda().device_type(); }
int count() { return cuda().count(); }
bool has_bf16(int index) { return cuda().has_bf16(index); }
int compute_capability(int index) { return cuda().compute_capability(index); }
int64_t free_bytes(int index) { return cuda().free_bytes(index); }
int64_t used_bytes(int index) { return cuda().used_bytes(index); }
void make_current(int index) { cuda().make_current(index); }
void* current_stream() { return cuda().current_stream(); }
std::shared_ptr<void> record_if_busy(void* stream) { return cuda().record_if_busy(stream); }
bool is_done(void* event) { return cuda().is_done(event); }
void pin(std::span<std::byte> memory) { cuda().pin(memory); }
void unpin(std::byte* start) noexcept { cuda().unpin(start); }

}  // namespace shardtune::ops::gpu::driver
