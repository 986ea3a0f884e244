#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardtune::comm {

enum class Element : uint8_t { kF32, kBF16 };

// An NCCL communicator. Each call is work on the thread's current stream, over the GPU's memory, and every member makes
// the same calls in the same order. Those of different communicators may run at the same time.
class DeviceCollectives {
 public:
  virtual ~DeviceCollectives() = default;

  // `whole` has an equal shard for each member. `own` is this one's, and may lie at its place in `whole`.
  virtual void all_gather(std::span<const std::byte> own, std::span<std::byte> whole) = 0;

  // Likewise. `own` receives the sum over the members of its shard.
  virtual void reduce_scatter(std::span<const std::byte> whole, std::span<std::byte> own, Element type) = 0;

  // Sums in place, and leaves the same bits on every member.
  virtual void all_reduce(std::span<std::byte> values, Element type) = 0;

  // Only the members that it names take part, each with a call that matches. Either span may be empty.
  virtual void send_and_receive(int to, std::span<const std::byte> sent, int from, std::span<std::byte> received) = 0;
};

}  // namespace shardtune::comm
