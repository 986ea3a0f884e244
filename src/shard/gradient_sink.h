#pragma once

#include <optional>
#include <vector>

#include "shard/exact_sums.h"
#include "shard/transport.h"

namespace shardtune::shard {

// Takes a buffer's Flat::trained_index, and a mark that kernels must follow before they touch its gradient.
using GradientListener = std::function<void(size_t shard, const ops::Mark&)>;

// Takes a unit's gradient from the model to its owner, for ShardedStore::acquire and release. This is the only place
// where gradients are reduced over ranks. A *pass* is one forward and backward sweep over the units, and a step has one
// or more.
//   ZeRO-2 and 3  reduce-scatter after each pass
//   ZeRO-1        accumulate whole, and reduce-scatter after the last
//   DDP           accumulate whole, and all-reduce after the last
// HSDP's replicas then all-reduce the shards, and those under a lighthouse do so in quorum/reduction.h.
class GradientSink {
 public:
  GradientSink(const StoreOptions& options, Flats& flats, Transport& transport, ops::Kernels& kernels,
               ops::Arena& arena);

  // Forgets the gradients. The new ones will be multiplied by `scale` as they are reduced. Exact sums will have so
  // many `terms`.
  void begin_step(float scale, int64_t terms);
  void expect_last_pass() { last_pass_ = true; }
  void set_listener(GradientListener listener) { on_complete_ = std::move(listener); }

  // Gives the view the memory into which the backward pass writes the unit's gradients.
  void lend(int unit, unit::UnitView& view);

  // Once they are written, starts their reduction and offload on the transport's thread.
  void collect();

  // Leaves the owned gradients in fp32, if they were summed in fixed point. No more can be added then.
  void finish();

  void add_estimate(int64_t passes, TrafficEstimate& estimate) const;

 private:
  // Room for those of a unit's gradients that cannot be written where they are kept.
  struct Slot {
    ops::Matrix memory;
    Transfer departure;
  };

  struct Loan {
    Flat* flat;
    ops::Matrix buffer;  // Its storage, or part of a slot.
    ops::Matrix lent;    // The same, unless accumulation is not fused.
  };

  struct Delivery {
    const Flat& flat;
    ops::Matrix whole;
    bool adds;  // To what earlier passes left in its storage.
    bool last;
    float scale;
  };

  void start_delivery(const Loan& loan);
  void deliver(const Delivery& delivery) const;
  void reduce(const Delivery& delivery, bool adds) const;
  template <typename Change>
  void change_stored(const Storage& storage, Range range, bool read, const Change& change) const;

  StoreOptions options_;
  Flats& flats_;
  Transport& transport_;
  ops::Kernels& kernels_;
  std::vector<Slot> slots_;  // The next to be written is first.
  ops::Matrix unfused_;
  ops::Matrix staging_;  // For a part of a vector that is not on the device.
  std::optional<ExactSums> exact_;
  std::vector<Loan> loans_;
  GradientListener on_complete_;
  float scale_ = 1;
  bool last_pass_ = false;
  int next_turn_ = 0;  // No unit before it may write its gradient in this step, if their memory is shared.
};

}  // namespace shardtune::shard
