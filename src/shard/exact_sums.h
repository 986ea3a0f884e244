#pragma once

#include "shard/transport.h"

namespace shardtune::shard {

// What GradientSink does in place of its sums in fp32, for train.exact. A pass is then one micro-batch, whose gradient
// is rounded to fixed point (ops/fixed_point.h). No way of adding those up, over passes, ranks or replicas, can change
// a bit of the sum. Only sums take twice the bytes: a single gradient travels in fp32, and its owner rounds it.
class ExactSums {
 public:
  ExactSums(const StoreOptions& options, const Flats& flats, Transport& transport, ops::Arena& arena);

  // The step's sums will have so many `terms`, over all ranks and replicas.
  void begin_step(int64_t terms);

  // Takes a pass's gradient, and if the sums are sharded that of the other ranks too. For sums that are whole and on
  // the device the model's thread may call it. Otherwise it is a job of the transport's, like the next.
  void add(const Flat& flat, const ops::Matrix& whole, ops::Write write) const;

  // After the last pass, completes the owned sums with what the other ranks have.
  void reduce(const Flat& flat) const;

  // Turns the owned sums into the fp32 gradients that lie in the same memory, once in a step.
  void finish();

 private:
  template <typename Change>
  void change_sums(const Storage& sums, int64_t length, ops::Write write, const Change& change) const;

  const Flats& flats_;
  Transport& transport_;
  ops::Matrix staged_sums_;  // For those that are not on the device.
  ops::Matrix floats_;
  bool is_finished_ = true;
};

}  // namespace shardtune::shard
