#include "shard/weight_supply.h"

#include <algorithm>
#include <ranges>

#include "base/quantity.h"

namespace shardtune::shard {
namespace {

using ops::Matrix;

bool gathered_in_place(const Flat& flat) { return flat.weights.on_device() && !flat.layout.weights_sharded; }
bool usable_in_place(const Flat& flat) { return gathered_in_place(flat) && !flat.layout.code; }

int64_t used_words(const Flat& flat) {
  return usable_in_place(flat) ? 0 : flat.layout.elements * bytes_of(flat.layout.type) / 4;
}

int64_t coded_words(const Flat& flat) {
  return flat.layout.code && !gathered_in_place(flat) ? words_for(*flat.layout.code, flat.layout.elements) : 0;
}

// Each buffer stays as well aligned as the slot.
int64_t slot_words(const Flat& flat) { return used_words(flat) + round_up(coded_words(flat), ops::kBlockElements); }

int64_t slot_words(const std::vector<Flat>& flats) {
  int64_t words = 0;
  for (const Flat& flat : flats) words += slot_words(flat);
  return words;
}

int64_t most_rounded_elements(const Flats& flats) {
  int64_t most = 0;
  for (const std::vector<Flat>& of_unit : flats) {
    int64_t elements = 0;
    for (const Flat& flat : of_unit) elements += flat.rounds_on_use ? flat.layout.elements : 0;
    most = std::max(most, elements);
  }
  return most;
}

// No gradient is kept through a round, in which rounding for each token would cost more than the matmuls.
Matrix rounded_for_round(const Flat& flat) {
  return as_vector(flat.grads.memory(), flat.layout.type, flat.layout.elements);
}

bool is_whole_on_device(const Flats& flats) {
  return std::ranges::all_of(
      flats, [](const std::vector<Flat>& of_unit) { return std::ranges::all_of(of_unit, gathered_in_place); });
}

// A teacher or a reference never samples.
bool samples(const Flat& flat) { return !flat.unit->parameters.front().of_second_model; }

Matrix room_to_hold(const Flat& flat, ops::Arena& arena) {
  if (gathered_in_place(flat) || !samples(flat)) return {};
  const FlatLayout& layout = flat.layout;
  return arena.matrix(1, in_code(layout.code, layout.all()).count, layout.code ? ops::DType::kI32 : layout.type);
}

void lend_codes(const Flat& flat, const Matrix& words, unit::UnitView& view) {
  const std::optional<ops::Code>& code = flat.layout.code;
  if (!code) return;
  for (const Piece& piece : flat.layout.parameters)
    view.parameters[piece.parameter].coded = {by_block(in_code(code, {piece.offset, piece.count}).of(words), code),
                                              *code};
}

}  // namespace

WeightSupply::WeightSupply(const StoreOptions& options, Flats& flats, Transport& transport, ops::Arena& arena)
    : flats_(flats),
      transport_(transport),
      slot_per_unit_(!options.reshard_after_forward),
      experts_on_demand_(options.experts_on_demand && !slot_per_unit_),
      holds_round_(options.holds_round || slot_per_unit_ || is_whole_on_device(flats)),
      held_(flats.size()),
      packed_(options.keeps_packed && holds_round_, options.compute, flats, arena) {
  std::vector<int64_t> sizes(flats.size());
  std::ranges::transform(flats, sizes.begin(), [](const std::vector<Flat>& of_unit) { return slot_words(of_unit); });
  if (!slot_per_unit_) sizes.assign(options.overlap ? 2 : 1, std::ranges::max(sizes));
  arena.use_for(ops::Purpose::kTransfers);
  for (const int64_t words : sizes) slots_.push_back({arena.matrix(1, words, ops::DType::kI32)});
  if (const int64_t elements = most_rounded_elements(flats); elements > 0)
    rounded_ = arena.use_for(ops::Purpose::kWeights).matrix(1, elements, options.compute);
  arena.use_for(ops::Purpose::kHeldWeights);
  for (size_t unit = 0; unit < flats.size(); ++unit) {
    for (const Flat& flat : flats[unit])
      held_[unit].push_back(holds_round_ && !slot_per_unit_ ? room_to_hold(flat, arena) : Matrix());
  }
  arena.use_for(ops::Purpose::kTransfers);
}

void WeightSupply::set_source(TileCallback read) {
  source_ = std::move(read);
  holds_frozen_ = false;
}

// Calls body(flat, its Whole) for each flat buffer of the unit.
template <typename Body>
void WeightSupply::for_each_whole(int unit, const Slot& slot, const Body& body) const {
  int64_t used = 0;
  for (size_t index = 0; Flat& flat : flats_[unit]) {
    const Matrix room = slot.memory.col_range(used, slot_words(flat));
    Whole whole;
    whole.used =
        usable_in_place(flat) ? flat.weights.memory() : as_vector(room, flat.layout.type, flat.layout.elements);
    whole.gathered = gathered_in_place(flat) ? flat.weights.memory()
                     : flat.layout.code      ? room.col_range(used_words(flat), coded_words(flat))
                                             : whole.used;
    if (const Matrix& held = held_[unit][index++]; held && is_holding())
      whole = {held, flat.layout.code ? whole.used : held};
    body(flat, whole);
    used += room.cols;
  }
}

void WeightSupply::lend(int unit, int next, unit::UnitView& view) {
  const Slot& slot = is_holding() ? slot_while_holding(unit) : wait_for(unit, next);
  int64_t first_rounded = 0;
  for_each_whole(unit, slot, [&](const Flat& flat, const Whole& whole) {
    flat.lend(flat.rounds_on_use ? rounded(flat, first_rounded) : whole.used, &unit::ParameterView::weight, view);
    if (flat.rounds_on_use) first_rounded += flat.layout.elements;
    if (lends_codes(flat)) {
      lend_codes(flat, whole.gathered, view);
    } else if (is_holding() && !slot_per_unit_) {
      decode(flat, flat.layout.all(), whole, transport_.model);
    }
  });
  if (is_holding()) packed_.lend(unit, view);
  view.fetch_rows = nullptr;
  if (!experts_on_demand_ || is_holding()) return;
  view.fetch_rows = [this, unit, &slot](int parameter, int64_t first_row, int64_t rows) {
    fetch_rows(unit, slot, parameter, {first_row, rows});
  };
}

// On the model's threads, which are many, and which then have the result in their caches.
Matrix WeightSupply::rounded(const Flat& flat, int64_t first) const {
  if (in_round_) return rounded_for_round(flat);
  const Matrix room = rounded_.col_range(first, flat.layout.elements);
  transport_.model.copy(flat.weights.memory(), room);
  return room;
}

void WeightSupply::forget() {
  expect(!in_round_, "no weight to change in a round of sampling");
  holds_trained_ = false;
  for (Slot& slot : slots_) slot.unit = -1;
  for (std::vector<Flat>& of_unit : flats_) {
    for (Flat& flat : of_unit) flat.stale = flat.layout.owners > 1 && !flat.layout.weights_sharded;
  }
}

void WeightSupply::begin_round() {
  expect(!in_round_, "the round before to have ended");
  in_round_ = true;
  empty_shared_slots();
  for (Flat& flat : flats_ | std::views::join) {
    if (!flat.rounds_on_use) continue;
    flat.has_gradient = false;
    transport_.model.copy(flat.weights.memory(), rounded_for_round(flat));
  }
  if (!holds_round_ || (holds_frozen_ && holds_trained_)) return;
  for (int unit = 0; unit < std::ssize(flats_); ++unit) hold(unit);
  transport_.wait_for_all();
  for (int unit = 0; unit < std::ssize(flats_) && !holds_frozen_; ++unit) make_packed_copies(unit);
  holds_frozen_ = holds_trained_ = true;
}

void WeightSupply::end_round() {
  in_round_ = false;
  empty_shared_slots();
}

// In a round they hold codes that are not decoded, and what the model decodes.
void WeightSupply::empty_shared_slots() {
  if (slot_per_unit_) return;
  for (Slot& slot : slots_) slot.unit = -1;
}

void WeightSupply::hold(int unit) {
  if (!samples(flats_[unit].front())) return;
  if (slot_per_unit_) {
    request(unit, nullptr);
    return;
  }
  for_each_whole(unit, slot_while_holding(unit), [&](Flat& flat, const Whole& whole) {
    if (!flat.layout.trained && holds_frozen_) return;
    const bool stale = std::exchange(flat.stale, false);
    if (stale || !gathered_in_place(flat))
      transport_.start(transport_.weights, [this, &flat, stale, whole] { fetch(flat, stale, whole); });
  });
}

void WeightSupply::make_packed_copies(int unit) {
  if (!packed_.has_any(unit)) return;
  unit::UnitView view{.parameters = std::vector<unit::ParameterView>(flats_[unit].front().unit->parameters.size())};
  for_each_whole(unit, slot_while_holding(unit), [&](const Flat& flat, const Whole& whole) {
    decode(flat, flat.layout.all(), whole, transport_.model);
    flat.lend(whole.used, &unit::ParameterView::weight, view);
  });
  packed_.pack(unit, view, transport_.model);
}

// A matrix that ends inside a block has no codes of its own.
bool WeightSupply::lends_codes(const Flat& flat) const {
  return in_round_ && flat.layout.code && std::ranges::all_of(flat.layout.parameters, [&](const Piece& piece) {
           const unit::Parameter& parameter = flat.unit->parameters[piece.parameter];
           return parameter.matrix_rows() * parameter.cols() % ops::kBlockElements == 0;
         });
}

const WeightSupply::Slot& WeightSupply::wait_for(int unit, int next) {
  const Slot& slot = request(unit, nullptr);
  if (next >= 0 && transport_.overlap) request(next, &slot);
  transport_.wait(slot.arrival);
  return slot;
}

WeightSupply::Slot& WeightSupply::request(int unit, const Slot* in_use) {
  if (const auto held = std::ranges::find(slots_, unit, &Slot::unit); held != slots_.end()) return *held;
  Slot& slot = slots_[slot_per_unit_ ? unit : in_use == slots_.data() ? 1 : 0];
  slot.unit = unit;
  slot.arrival = {};
  for_each_whole(unit, slot, [&](Flat& flat, const Whole& whole) {
    const bool stale = std::exchange(flat.stale, false);
    if (stale || !usable_in_place(flat))
      slot.arrival = transport_.start(transport_.weights, [this, &flat, stale, whole] { fetch(flat, stale, whole); });
  });
  return slot;
}

void WeightSupply::fetch(const Flat& flat, bool stale, const Whole& whole) const {
  if (waits_for_demand(flat)) {
    for (const Piece& piece : flat.layout.parameters) {
      if (!flat.unit->parameters[piece.parameter].is_stack) fetch_part(flat, {piece.offset, piece.count}, whole);
    }
    return;
  }
  Lane& lane = transport_.weights;
  const bool gather = stale || flat.layout.weights_sharded;
  // A shard that is kept on the device is sent from where it lies.
  const bool sends_kept = flat.layout.weights_sharded && flat.weights.on_device();
  if (!sends_kept) read(flat, gather ? flat.owned : flat.layout.all(), whole);
  if (gather) {
    const Matrix own = sends_kept ? flat.weights.memory() : in_code(flat.layout.code, flat.owned).of(whole.gathered);
    lane.collectives->all_gather(transport_.shard_group, own, whole.gathered, flat.layout.fp8);
  }
  if (stale && !gathered_in_place(flat))
    lane.copy([&](ops::Kernels& kernels) { flat.weights.write(kernels, 0, whole.gathered); });
  decode_on_arrival(flat, flat.layout.all(), whole);
}

bool WeightSupply::waits_for_demand(const Flat& flat) const {
  return experts_on_demand_ && !is_holding() && flat.layout.owners == 1 && !usable_in_place(flat);
}

void WeightSupply::fetch_rows(int unit, const Slot& slot, int parameter, Range rows) {
  for_each_whole(unit, slot, [&](const Flat& flat, const Whole& whole) {
    const auto piece = std::ranges::find(flat.layout.parameters, parameter, &Piece::parameter);
    if (piece == flat.layout.parameters.end() || !waits_for_demand(flat)) return;
    const int64_t cols = flat.unit->parameters[parameter].cols();
    const Range elements{piece->offset + rows.first * cols, rows.count * cols};
    transport_.wait(transport_.start(transport_.weights, [&] { fetch_part(flat, elements, whole); }));
  });
}

// With the rest of the blocks that they lie in.
void WeightSupply::fetch_part(const Flat& flat, Range elements, const Whole& whole) const {
  const int64_t first = elements.first / ops::kBlockElements * ops::kBlockElements;
  const Range blocks{first, round_up(elements.first + elements.count, ops::kBlockElements) - first};
  read(flat, blocks, whole);
  decode_on_arrival(flat, blocks, whole);
}

void WeightSupply::read(const Flat& flat, Range elements, const Whole& whole) const {
  const Range local = in_code(flat.layout.code, elements);
  const auto read_file = [&](const unit::Parameter& parameter, int64_t first, const Matrix& values) {
    source_(parameter, first, values);
    transport_.traffic.disk_read_bytes += std::ssize(values.bytes());
  };
  if (gathered_in_place(flat)) return;
  transport_.weights.copy_ahead([&](ops::Kernels& kernels) {
    if (flat.streamed && flat.comes_in_code()) {
      flat.read_words(read_file, elements, local.of(whole.gathered), transport_.tile, kernels);
    } else if (flat.streamed) {
      flat.read_parameters(read_file, std::nullopt, local, local.of(whole.gathered), transport_.tile, kernels);
    } else {
      flat.weights.read(kernels, local.first - in_code(flat.layout.code, flat.kept_weights()).first,
                        local.of(whole.gathered));
    }
  });
}

// A unit's own slot outlasts the round. A held round has one slot for all units, so they are decoded as they are lent.
void WeightSupply::decode_on_arrival(const Flat& flat, Range elements, const Whole& whole) const {
  if (slot_per_unit_ || !(is_holding() || lends_codes(flat)))
    decode(flat, elements, whole, *transport_.weights.kernels);
}

void WeightSupply::decode(const Flat& flat, Range elements, const Whole& whole, ops::Kernels& kernels) {
  const std::optional<ops::Code>& code = flat.layout.code;
  if (!code) return;
  kernels.dequantise(*code, by_block(in_code(code, elements).of(whole.gathered), code),
                     by_block(elements.of(whole.used)));
}

void WeightSupply::add_estimate(std::span<const unit::Visit> visits, int64_t passes, TrafficEstimate& estimate) const {
  std::vector<int64_t> fetches(flats_.size());
  for (const unit::Visit& visit : visits) {
    if (visit.weights) fetches[visit.unit] = slot_per_unit_ ? 1 : fetches[visit.unit] + passes;
  }
  for (size_t unit = 0; unit < flats_.size(); ++unit) {
    for (const Flat& flat : flats_[unit]) {
      const FlatLayout& layout = flat.layout;
      const auto bytes_for = [&](int64_t elements) {
        return layout.code ? words_for(*layout.code, elements) * 4 : elements * bytes_of(layout.type);
      };
      const int64_t shard_bytes = layout.fp8 ? layout.shard_elements / ops::kBlockElements * ops::kFp8BlockWords * 4
                                             : bytes_for(layout.shard_elements);
      const int64_t gathers = layout.owners == 1 ? 0 : layout.weights_sharded ? fetches[unit] : 1;
      estimate.network_bytes += gathers * (layout.owners - 1) * shard_bytes;
      estimate.sharding_collectives += gathers;
      if (flat.weights.on_device()) continue;
      const int64_t refreshed = layout.owners > 1 && !layout.weights_sharded ? flat.owned.count : 0;
      (flat.weights.memory() ? estimate.host_bytes : estimate.disk_bytes) +=
          bytes_for(fetches[unit] * flat.kept_weights().count + refreshed);
    }
  }
}

}  // namespace shardtune::shard
