#pragma once

#include <functional>
#include <span>
#include <vector>

#include "comm/group.h"
#include "shard/gradient_sink.h"
#include "shard/owned_tiles.h"
#include "shard/weight_loader.h"
#include "shard/weight_supply.h"
#include "shard/weights_hash.h"
#include "shard/whole_matrices.h"

// ZeRO and FSDP: where each unit's weights, gradients and optimizer state are kept, and their all-gather
// (weight_supply.h), reduce-scatter (gradient_sink.h) and offload (storage.h).
namespace shardtune::shard {

// Elements of one trained tensor, with one of the vectors kept for them: 0 is the fp32 master weights, and the
// optimizer's follow. Says nothing of any layout.
struct StateRange {
  StateRange part(Range range) const {
    return {parameter, vector, first_element + range.first, range.count, name, type};
  }

  const unit::Parameter* parameter;
  int vector;
  int64_t first_element;  // Of a vector that is in a code, these two count its words.
  int64_t count;
  std::string_view name;               // The vector's.
  ops::DType type = ops::DType::kF32;  // Or int32, for words.
};

// Master weights, and the ranks that have them: every `stride`th from `first_rank` on.
struct HeldWeights {
  StateRange range;
  int first_rank = 0;
  int stride = 1;
};

// Fills a host vector of the range's type.
using StateReader = std::function<void(const StateRange&, const ops::Matrix& values)>;

// Where this rank keeps its shard of one trained flat buffer.
struct OwnedShard {
  const unit::Unit& unit;
  const FlatLayout& layout;
  Storage grads;
  std::span<const Storage> state;  // The master weights, and then the optimizer's vectors.
  Storage sums;  // Empty unless they are exact. The gradient is then here, in fixed point, until its norm is taken.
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

  // Every trained weight once, whichever ranks have it. The list is the same on all.
  std::vector<HeldWeights> trained_weights() const;

  // What this rank is to save. Over all ranks that is every value once, and those that have the same ones share them
  // out.
  std::vector<StateRange> state_to_save() const;

  // Reads a range that this rank has. Another thread may call it with kernels of its own, until the next `update`.
  void read_state(const StateRange& range, const ops::Matrix& values, ops::Kernels& kernels) const;

  // For the exchange with replicas that have stores of their own. Between passes, gradients may be changed before
  // `gradient_norm`, and state before an `update` that rounds it. Another thread may read state, as in `read_state`.
  std::vector<OwnedShard> owned_shards() const;

  // Comes before `kernels` read or write the state of those shards, between steps.
  void await_state(ops::Kernels& kernels) const { kernels.follow(state_written_); }

  // Makes the model use master weights that were written to their storage.
  void adopt_master_weights();

  // Hears on the transfers' thread, in the order of the model's visits, as each of `owned_shards` has its whole
  // gradient in a step's last pass. It must not block.
  void on_gradient_complete(GradientListener listener) { gradients_.set_listener(std::move(listener)); }

  // Host values, zero at first, that belong to the state and are saved with it. The caller keeps them alike on all
  // ranks, and leaves them alone while the state is read.
  std::span<float> carried() const { return {carried_.memory().row<float>(0), static_cast<size_t>(carried_.size())}; }

  // Forgets the gradients. Returns what the model must multiply its loss by for them to be those of loss / `count`.
  // Exact sums need to know the step's `micro_batches`, over all ranks and replicas.
  double begin_step(double count, int64_t micro_batches = 1);

  // The next pass is the step's last, and completes the gradients.
  void expect_last_pass() { gradients_.expect_last_pass(); }

  void begin_pass(std::span<const unit::Visit> visits) override;
  const unit::UnitView& acquire(int unit) override;
  void release() override;
  void end_pass() override;
  void begin_round() override { weights_.begin_round(); }
  void end_round() override { weights_.end_round(); }
  bool holds_round() const override { return weights_.holds_round(); }

  // Over the whole model. The same bits on every rank; NaN if any gradient is not finite. Waits for the device.
  double gradient_norm();

  // For an optimizer that has asked for `whole_matrices`, before its `update`.
  void change_matrix_gradients(const MatrixSteps& steps) { matrices_.change_gradients(steps); }

  void update(const OwnedTiles::Visitor& optimizer);

  // Of the trained master weights. The same on every rank, and in any layout.
  uint64_t weights_hash() { return hash_trained_weights(flats_, transport_); }

  const Traffic& traffic() const { return traffic_; }
  TrafficEstimate estimate_traffic(std::span<const unit::Visit> visits, int64_t passes) const;
  int64_t disk_bytes() const { return allocator_.disk_bytes(); }
  int64_t owned_elements() const;

 private:
  template <typename Body>
  void for_each_trained(const Body& body) const;
  static StateRange range_of(const Flat& flat, int vector, const Piece& piece);
  void load_state(const Flat& flat, int vector, const StateReader& saved, const ops::Matrix& tile);

  StoreOptions options_;
  ops::Kernels& kernels_;
  Traffic traffic_;
  StorageAllocator allocator_;
  Flats flats_;
  Transport transport_;
  WeightLoader loader_;
  WeightSupply weights_;
  GradientSink gradients_;
  OwnedTiles owned_;
  WholeMatrices matrices_;
  Storage carried_;
  bool loaded_ = false;
  ops::Mark state_written_;

  std::span<const unit::Visit> visits_;  // Starting with the current one.
  unit::UnitView view_;
};

}  // namespace shardtune::shard
