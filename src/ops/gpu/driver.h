#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

// The little about a GPU that ATen has no device-neutral call for. The engine's definitions call CUDA's runtime, and
// the tests' stand-in replaces them. All throw RunError.
namespace shardtune::ops::gpu::driver {

// A c10::DeviceType.
int8_t device_type();

// At least 1. Otherwise the error says why there is none, and what to do.
int count();

bool has_bf16(int index);
int compute_capability(int index);  // 90 for sm_90.
int64_t free_bytes(int index);
int64_t used_bytes(int index);  // By every process.

// Of this thread. A stream is a cudaStream_t.
void make_current(int index);
void* current_stream();

// An event at the end of the stream's work so far, or null if that is done. Neither call waits for the GPU.
std::shared_ptr<void> record_if_busy(void* stream);
bool is_done(void* event);

// ATen's own pinned memory comes in powers of two, which would waste up to half of what is offloaded.
void pin(std::span<std::byte> memory);
void unpin(std::byte* start) noexcept;

}  // namespace shardtune::ops::gpu::driver
