#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "comm/group.h"
#include "ops/memory.h"
#include "shard/layout.h"
#include "unit/unit.h"

namespace shardtune::shard {

struct StoreOptions {
  ops::DType compute = ops::DType::kF32;
  int optimizer_vectors = 0;  // The fp32 values that the optimizer keeps for each trained weight.
};

// A stretch of trained weights that this rank owns, as vectors of whole blocks.
struct OwnedTile {
  ops::Matrix weight;  // The fp32 master.
  ops::Matrix grad;
  ops::Matrix state;    // A row for each of the optimizer's vectors.
  ops::Matrix rounded;  // Absent, or where the new weight must also be written.
};

// Takes or fills a host vector: the elements of the parameter's tensor from `first_element` on.
using TileCallback = std::function<void(const unit::Parameter&, int64_t first_element, const ops::Matrix& values)>;

// Owns every weight, gradient and optimizer value, each sharded over the group's ranks, and is the only code that
// moves or sums them. While the model works on one unit, the next is gathered and the one before is reduced.
// Every rank makes the same calls in the same order.
class ShardedStore final : public unit::UnitStore {
 public:
  ShardedStore(std::span<const unit::Unit> units, const StoreOptions& options, ops::Kernels& kernels,
               comm::Group& group);

  // Asks `read` for this rank's shards alone, in each parameter's stored type.
  void load(const TileCallback& read);

  // Hands every trained weight to `write` on rank 0, in fp32.
  void stream_trained(const TileCallback& write);

  void begin_pass(std::span<const unit::Visit> visits) override;
  const unit::UnitView& acquire(int unit) override;
  void release() override;
  void end_pass() override;

  // Until this is called, each pass adds to the gradients.
  void drop_gradients();

  // Over the whole model. The same bits on every rank; NaN if any gradient is not finite.
  double gradient_norm();

  void update(const std::function<void(const OwnedTile&)>& optimizer);

  int64_t planned_bytes() const { return arena_.bytes(); }

 private:
  struct Flat {
    FlatLayout layout;
    ops::Matrix weights;  // This rank's shard, as the model sees it.
    ops::Matrix master;   // The same memory, unless trained weights are seen rounded.
    ops::Matrix grad;
    ops::Matrix state;
    bool has_gradient = false;
  };

  // Room for one whole unit's weights.
  struct GatherSlot {
    ops::Matrix memory;
    int unit = -1;
    std::vector<comm::Event> arrivals;
  };

  // Room for one unit's whole gradient, and for the other ranks' parts of this rank's shard.
  struct ReduceSlot {
    ops::Matrix own;
    ops::Matrix received;
    Flat* flat = nullptr;
    comm::Event arrival;
  };

  template <typename Body>
  void for_each_whole(int unit, const GatherSlot& slot, const Body& body);
  GatherSlot& start_gather(int unit, const GatherSlot* in_use);
  void prefetch(const GatherSlot* in_use);
  void set_views(const Flat& flat, const ops::Matrix& whole, ops::Matrix unit::ParameterView::* member);
  Flat* trained_flat(int unit);
  void lend_gradient(Flat& flat);
  ops::Matrix received_from(const ReduceSlot& slot, int peer) const;
  void finish_reduction(ReduceSlot& slot);

  std::span<const unit::Unit> units_;
  ops::Kernels& kernels_;
  comm::Group& group_;
  ops::Arena arena_;
  std::vector<std::vector<Flat>> flats_;  // By unit.
  std::array<GatherSlot, 2> gathers_;
  std::array<ReduceSlot, 2> reductions_;  // The one being written, and the one on its way.

  std::span<const unit::Visit> visits_;  // Starting with the current one.
  unit::UnitView view_;
};

}  // namespace shardtune::shard
