#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// The little about a GPU that ATen has no device-neutral call for. The engine's definitions call CUDA's runtime, and
// the tests' stand-in replaces them. All throw RunError.
namespace shardtune::ops::gpu::driver {

// A c10::DeviceType.
int8_t device_type();

// At least 1. Otherwise the error says why there is none, and what to do.
int count();

bool has_bf16(int index);
int64_t free_bytes(int index);

// ATen's own pinned memory comes in powers of two, which would waste up to half of what is offloaded.
void pin(std::span<std::byte> memory);
void unpin(std::byte* start) noexcept;

}  // namespace shardtune::ops::gpu::driver
