#pragma once

#include <vector>

#include "shard/transport.h"

namespace shardtune::shard {

// Brings a unit's whole weights to the device: from its storage or the model's files, and from the other ranks.
class WeightSupply {
 public:
  WeightSupply(const StoreOptions& options, Flats& flats, Transport& transport, ops::Arena& arena);

  // Where streamed weights come from.
  void set_source(TileCallback read) { source_ = std::move(read); }

  // Waits for `unit` and lends its weights. They stay until the next call, and meanwhile `next` is fetched, unless it
  // is negative.
  void lend(int unit, int next, unit::UnitView& view);

  // The trained weights have changed.
  void forget();

  void add_estimate(std::span<const unit::Visit> visits, int64_t passes, TrafficEstimate& estimate) const;

 private:
  // Room for those of a unit's flat buffers that cannot be used where they are kept.
  struct Slot {
    ops::Matrix memory;
    int unit = -1;
    Transfer arrival;
  };

  // Where one flat buffer is put together, as it is kept, and where the model then finds it. They differ only for a
  // code.
  struct Whole {
    ops::Matrix gathered;
    ops::Matrix used;
  };

  template <typename Body>
  void for_each_whole(int unit, const Slot& slot, const Body& body) const;
  Slot& request(int unit, const Slot* in_use);
  void fetch(const Flat& flat, bool stale, const Whole& whole) const;
  bool waits_for_demand(const Flat& flat) const;
  void fetch_rows(int unit, const Slot& slot, int parameter, Range rows);
  void fetch_part(const Flat& flat, Range elements, const Whole& whole) const;
  void read(const Flat& flat, Range elements, const Whole& whole) const;
  void decode(const Flat& flat, Range elements, const Whole& whole) const;

  Flats& flats_;
  Transport& transport_;
  bool slot_per_unit_;
  bool experts_on_demand_;
  std::vector<Slot> slots_;
  TileCallback source_;
};

}  // namespace shardtune::shard
