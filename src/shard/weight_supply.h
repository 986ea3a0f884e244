#pragma once

#include <atomic>
#include <vector>

#include "shard/packed_copies.h"
#include "shard/transport.h"

namespace shardtune::shard {

// Brings a unit's whole weights to the device: from its storage or the model's files, and from the other ranks.
class WeightSupply {
 public:
  WeightSupply(const StoreOptions& options, Flats& flats, Transport& transport, ops::Arena& arena);

  // Where streamed weights come from.
  void set_source(TileCallback read);

  // Waits for `unit` and lends its weights. They stay until the next call, and meanwhile `next` is fetched, unless it
  // is negative.
  void lend(int unit, int next, unit::UnitView& view);

  // The trained weights have changed.
  void forget();

  // As the store's. What is frozen is gathered for the first round only, and what is trained for the first after it
  // has changed. In any round, held or not, weights in a code are lent as they are kept.
  void begin_round();
  void end_round();
  bool holds_round() const { return holds_round_; }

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
  bool is_holding() const { return in_round_ && holds_round_; }
  bool lends_codes(const Flat& flat) const;
  const Slot& slot_while_holding(int unit) const { return slots_[slot_per_unit_ ? unit : 0]; }
  void empty_shared_slots();
  void hold(int unit);
  void make_packed_copies(int unit);
  ops::Matrix rounded(const Flat& flat, int64_t first) const;
  const Slot& wait_for(int unit, int next);
  Slot& request(int unit, const Slot* in_use);
  void fetch(const Flat& flat, bool stale, const Whole& whole) const;
  bool waits_for_demand(const Flat& flat) const;
  void fetch_rows(int unit, const Slot& slot, int parameter, Range rows);
  void fetch_part(const Flat& flat, Range elements, const Whole& whole) const;
  void read(const Flat& flat, Range elements, const Whole& whole) const;
  void decode_on_arrival(const Flat& flat, Range elements, const Whole& whole) const;
  static void decode(const Flat& flat, Range elements, const Whole& whole, ops::Kernels& kernels);

  Flats& flats_;
  Transport& transport_;
  bool slot_per_unit_;
  bool experts_on_demand_;
  bool holds_round_;
  std::vector<Slot> slots_;
  ops::Matrix rounded_;  // For the current unit's buffers that are rounded on use.
  TileCallback source_;

  // For a round that is held, by unit: each flat buffer as it is kept, unless it is whole on the device anyway.
  std::vector<std::vector<ops::Matrix>> held_;
  PackedCopies packed_;
  std::atomic<bool> in_round_ = false;  // An error may end a round while a transfer is under way.
  bool holds_frozen_ = false;           // Whether those copies are up to date.
  bool holds_trained_ = false;
};

}  // namespace shardtune::shard
