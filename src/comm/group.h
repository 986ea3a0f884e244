#pragma once

#include <functional>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/error.h"

namespace shardtune::comm {

// A connection broke. Usually the echo of another rank's failure, which is the one to report.
class PeerLost : public RunError {
 public:
  using RunError::RunError;
};

// The end of a transfer, whose buffers belong to it until then.
class Event {
 public:
  Event() = default;
  explicit Event(std::function<void()> wait) : wait_(std::move(wait)) {}

  // Throws PeerLost. Waiting again does nothing.
  void wait() {
    if (wait_) std::exchange(wait_, nullptr)();
  }

 private:
  std::function<void()> wait_;
};

// What this rank sends to one peer and receives from it. Either may be empty.
struct Exchange {
  std::span<const std::byte> send;
  std::span<std::byte> receive;
};

// Ranks that work together. Every one of them makes the same calls in the same order.
class Group {
 public:
  virtual ~Group() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Starts an all-to-all, asking `with` about every rank but this one. All collectives are made of this: it moves
  // bytes straight between the callers' buffers, and leaves sums to them, and so the order of sums too.
  virtual Event exchange(const std::function<Exchange(int peer)>& with) = 0;

  // Every rank's value, by rank.
  template <typename T>
  std::vector<T> gather(const T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> values(size(), value);
    exchange([&](int peer) {
      return Exchange{std::as_bytes(std::span(&value, 1)), std::as_writable_bytes(std::span(&values[peer], 1))};
    }).wait();
    return values;
  }

  void barrier() { gather(char{}); }
};

// The group of a run with one rank.
class Alone final : public Group {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  Event exchange(const std::function<Exchange(int peer)>& /*with*/) override { return {}; }
};

}  // namespace shardtune::comm
