#pragma once

#include <functional>
#include <span>
#include <vector>

#include "comm/group.h"
#include "shard/gradient_sink.h"
#include "shard/owned_tiles.h"
#include "shard/weight_supply.h"

namespace shardtune::shard {

// Elements of one trained tensor, with one of the vectors kept for them: 0 is the fp32 master weights, and the
// optimizer's follow. Says nothing of any layout.
struct StateRange {
  const unit::Parameter* parameter;
  int vector;
  int64_t first_element;
  int64_t count;
};

// Fills an fp32 host vector.
using StateReader = std::function<void(const StateRange&, const ops::Matrix& values)>;

// Where this rank keeps its shard of one trained flat buffer. Each vector has `layout.shard_elements` fp32 values.
struct OwnedShard {
  const FlatLayout& layout;
  Home grads;
  std::span<const Home> state;  // The master weights, and then the optimizer's vectors.
};

// Owns every weight, gradient and optimizer value, each with one declared placement, and is the only code that moves
// or sums them. Every rank makes the same calls in the same order.
class ShardedStore final : public unit::UnitStore {
 public:
  ShardedStore(std::span<const unit::Unit> units, const StoreOptions& options, ops::Kernels& kernels, ops::Arena& arena,
               comm::Group& world);
  ~ShardedStore() override;

  // Asks `start` only for what this rank keeps, in each parameter's stored type, and keeps it to stream frozen weights
  // from. If there is `saved` state, trained parameters come from that instead.
  void load(const TileCallback& start, const StateReader& saved = {});

  // Hands every trained weight to `write` on rank 0, in fp32.
  void stream_trained(const TileCallback& write);

  // What this rank is to save. Over all ranks, that is every value once.
  std::vector<StateRange> state_to_save() const;

  // Reads part of such a range. Another thread may call it with kernels of its own, until the next `update`.
  void read_state(const StateRange& range, const ops::Matrix& values, ops::Kernels& kernels) const;

  // For the exchange with replicas that have stores of their own. Between passes, gradients may be changed before
  // `gradient_norm`, and state before an `update` that rounds it. Another thread may read state, as in `read_state`.
  std::vector<OwnedShard> owned_shards() const;

  // Forgets the gradients. Returns what the model must multiply its loss by for them to be those of loss / `count`.
  double begin_step(double count);

  // The next pass is the step's last, and completes the gradients.
  void expect_last_pass() { gradients_.expect_last_pass(); }

  void begin_pass(std::span<const unit::Visit> visits) override;
  const unit::UnitView& acquire(int unit) override;
  void release() override;
  void end_pass() override;

  // Over the whole model. The same bits on every rank; NaN if any gradient is not finite.
  double gradient_norm();

  void update(const OwnedTiles::Visitor& optimizer);

  const Traffic& traffic() const { return traffic_; }
  TrafficEstimate estimate_traffic(std::span<const unit::Visit> visits, int64_t passes) const;
  int64_t disk_bytes() const { return homes_.disk_bytes(); }
  int64_t owned_elements() const;

 private:
  template <typename Body>
  void for_each_trained(const Body& body) const;

  StoreOptions options_;
  ops::Kernels& kernels_;
  Traffic traffic_;
  Homes homes_;
  Flats flats_;
  Transport transport_;
  WeightSupply weights_;
  GradientSink gradients_;
  OwnedTiles owned_;

  std::span<const unit::Visit> visits_;  // Starting with the current one.
  unit::UnitView view_;
};

}  // namespace shardtune::shard
