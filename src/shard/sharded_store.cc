#include "shard/sharded_store.h"

#include <algorithm>
#include <cmath>

#include "base/quantity.h"
#include "shard/tree_sum.h"

namespace shardtune::shard {
namespace {

using ops::DType;
using ops::Matrix;

Flats place_units(std::span<const unit::Unit> units, const StoreOptions& options, const comm::Group& world,
                  StorageAllocator& allocator, ops::Arena& arena) {
  expect(world.size() % options.replicas == 0, "replicas that divide the ranks");
  const int ranks = world.size() / options.replicas;
  Flats flats(units.size());
  size_t trained = 0;
  for (size_t i = 0; i < units.size(); ++i) {
    for (FlatLayout& layout : lay_out(units[i], options, ranks)) {
      Flat& flat = flats[i].emplace_back(units[i], std::move(layout), world.rank() % ranks, options, allocator);
      if (flat.layout.trained) flat.trained_index = trained++;
    }
  }
  place_gradients(flats, options, allocator, arena);
  return flats;
}

StateRange carried_range(int64_t count) {
  static const unit::Parameter parameter{.name = "carried"};
  return {&parameter, 0, 0, count, "values"};
}

}  // namespace

ShardedStore::ShardedStore(std::span<const unit::Unit> units, const StoreOptions& options, ops::Kernels& kernels,
                           ops::Arena& arena, comm::Group& world)
    : options_(options),
      kernels_(kernels),
      allocator_(options, arena, traffic_),
      flats_(place_units(units, options, world, allocator_, arena)),
      transport_(options, flats_, kernels, arena, world, traffic_),
      loader_(options, flats_, transport_, arena),
      weights_(options, flats_, transport_, arena),
      gradients_(options, flats_, transport_, kernels, arena),
      owned_(options, flats_, transport_, arena),
      matrices_(options, flats_, transport_, allocator_, arena),
      carried_(allocator_.make_in(ops::Place::kHost, ops::Purpose::kOptimizer, options.carried_floats, DType::kF32)) {}

// A job under way uses the members that would be destroyed before the worker.
ShardedStore::~ShardedStore() { transport_.worker.stop(); }

template <typename Body>
void ShardedStore::for_each_trained(const Body& body) const {
  for (const std::vector<Flat>& of_unit : flats_) {
    for (const Flat& flat : of_unit) {
      if (flat.layout.trained) body(flat);
    }
  }
}

StateRange ShardedStore::range_of(const Flat& flat, int vector, const Piece& piece) {
  const unit::Parameter& parameter = flat.unit->parameters[piece.parameter];
  const Range kept = in_code(flat.state_codes[vector], {parameter.first_element() + piece.first, piece.count});
  return {&parameter, vector, kept.first, kept.count, flat.state_names[vector], flat.state[vector].type()};
}

void ShardedStore::load(const TileCallback& start, const StateReader& saved) {
  kernels_.finish();
  const ops::Allocation memory = ops::allocate_host(kTileElements * bytes_of(DType::kF32));
  const Matrix tile{memory.get(), DType::kF32, ops::Place::kHost, 1, kTileElements, kTileElements};
  const auto zeros = [&](const StateRange& /*range*/, const Matrix& values) { kernels_.zero(values); };
  const auto saved_weights = [&](const unit::Parameter& parameter, int64_t first, const Matrix& values) {
    saved({&parameter, 0, first, values.cols, "weight"}, values);
  };
  for (const std::vector<Flat>& of_unit : flats_) {
    for (const Flat& flat : of_unit) {
      if (flat.layout.trained && saved) {
        loader_.load(flat, saved_weights, DType::kF32, tile);
      } else if (!flat.streamed) {
        loader_.load(flat, start, std::nullopt, tile);
      }
      // New memory is zero already, and costs nothing until it is touched.
      for (int vector = 1; vector < std::ssize(flat.state) && (saved || loaded_); ++vector) {
        load_state(flat, vector, saved ? saved : StateReader(zeros), tile);
      }
    }
  }
  std::ranges::fill(carried(), 0);
  if (saved && carried_.size() > 0) saved(carried_range(carried_.size()), carried_.memory());
  loaded_ = true;
  state_written_ = kernels_.mark();
  weights_.set_source(start);
  weights_.forget();
}

// The gaps between parameters stay zero.
void ShardedStore::load_state(const Flat& flat, int vector, const StateReader& saved, const Matrix& tile) {
  for (const Piece& piece : flat.layout.pieces_in(flat.owned)) {
    const StateRange range = range_of(flat, vector, piece);
    const int64_t offset = in_code(flat.state_codes[vector], {piece.offset, 0}).first;
    for_each_range(range.count, kTileElements, [&](Range part) {
      const Matrix values = as_vector(tile, range.type, part.count);
      saved(range.part(part), values);
      flat.state[vector].write(kernels_, offset + part.first, values);
    });
  }
}

std::vector<HeldWeights> ShardedStore::trained_weights() const {
  std::vector<HeldWeights> held;
  for_each_trained([&](const Flat& flat) {
    for (int owner = 0; owner < flat.layout.owners; ++owner) {
      for (const Piece& piece : flat.layout.pieces_in(flat.layout.owned_by(owner)))
        held.push_back({range_of(flat, 0, piece), owner, flat.layout.owners});
    }
  });
  return held;
}

std::vector<StateRange> ShardedStore::state_to_save() const {
  std::vector<StateRange> ranges;
  const comm::Group& world = transport_.world;
  for_each_trained([&](const Flat& flat) {
    const int copies = world.size() / flat.layout.owners;
    const int64_t share = round_up(ceil_div(flat.owned.count, copies), ops::kBlockElements);
    const int64_t first = std::min(world.rank() / flat.layout.owners * share, flat.owned.count);
    const Range saved{flat.owned.first + first, std::min(share, flat.owned.count - first)};
    for (int vector = 0; vector < std::ssize(flat.state); ++vector) {
      for (const Piece& piece : flat.layout.pieces_in(saved)) ranges.push_back(range_of(flat, vector, piece));
    }
  });
  if (world.rank() == 0 && carried_.size() > 0) ranges.push_back(carried_range(carried_.size()));
  return ranges;
}

void ShardedStore::read_state(const StateRange& range, const Matrix& values, ops::Kernels& kernels) const {
  if (range.parameter == carried_range(0).parameter) return carried_.read(kernels, range.first_element, values);
  kernels.follow(state_written_);
  for_each_trained([&](const Flat& flat) {
    for (const Piece& piece : flat.layout.parameters) {
      if (&flat.unit->parameters[piece.parameter] != range.parameter) continue;
      const auto kept = [&](int64_t element) { return in_code(flat.state_codes[range.vector], {element, 0}).first; };
      const int64_t in_flat = kept(piece.offset) + range.first_element - kept(range.parameter->first_element());
      flat.state[range.vector].read(kernels, in_flat - kept(flat.owned.first), values);
    }
  });
}

void ShardedStore::adopt_master_weights() {
  owned_.update_weights([&](const OwnedTile& tile) {
    if (tile.rounded) kernels_.copy(tile.state[0], tile.rounded);
  });
  state_written_ = kernels_.mark();
  weights_.forget();
}

std::vector<OwnedShard> ShardedStore::owned_shards() const {
  std::vector<OwnedShard> shards;
  for_each_trained([&](const Flat& flat) {
    shards.push_back({*flat.unit, flat.layout, flat.owned_grads(), flat.state, flat.owned_sums()});
  });
  return shards;
}

double ShardedStore::begin_step(double count, int64_t micro_batches) {
  const bool averages = options_.average_in_collective && transport_.world.size() > 1;
  gradients_.begin_step(averages ? static_cast<float>(1 / count) : 1, micro_batches);
  return averages ? 1 : 1 / count;
}

void ShardedStore::begin_pass(std::span<const unit::Visit> visits) {
  expect(visits_.empty(), "the pass before to have ended");
  visits_ = visits;
}

const unit::UnitView& ShardedStore::acquire(int unit) {
  expect(!visits_.empty() && visits_.front().unit == unit, "the visit that was announced");
  view_.parameters.assign(flats_[unit].front().unit->parameters.size(), {});
  if (visits_.front().weights) {
    const std::span later = visits_.subspan(1);
    const auto next = std::ranges::find_if(later, &unit::Visit::weights);
    weights_.lend(unit, next == later.end() ? -1 : next->unit, view_);
  }
  if (visits_.front().gradients) gradients_.lend(unit, view_);
  return view_;
}

void ShardedStore::release() {
  visits_ = visits_.subspan(1);
  gradients_.collect();
}

void ShardedStore::end_pass() {
  expect(visits_.empty(), "every announced visit to have been made");
  transport_.wait_for_all();
}

double ShardedStore::gradient_norm() {
  for_each_trained([](const Flat& flat) { expect(flat.has_gradient, "a gradient for every trained weight"); });
  gradients_.finish();
  // What every rank holds whole is counted once, and so is what the replicas hold alike.
  ops::ExactSum all;
  ops::ExactSum sharded;
  // Offloaded gradients are summed by the host.
  if (options_.offload != Offload::kNone) kernels_.finish();
  owned_.read_gradients(
      [&](const OwnedTile& tile) { kernels_.sum_squares(tile.grad, tile.layout.owners == 1 ? all : sharded); });
  kernels_.finish();
  tree_sum(transport_.shard_group, std::span(&sharded, 1), [](ops::ExactSum sum, const ops::ExactSum& term) {
    sum.add(term);
    return sum;
  });
  all.add(sharded);
  return std::sqrt(all.value());
}

void ShardedStore::update(const OwnedTiles::Visitor& optimizer) {
  owned_.update(optimizer);
  state_written_ = kernels_.mark();
  weights_.forget();
}

TrafficEstimate ShardedStore::estimate_traffic(std::span<const unit::Visit> visits, int64_t passes) const {
  TrafficEstimate estimate;
  weights_.add_estimate(visits, passes, estimate);
  gradients_.add_estimate(passes, estimate);
  owned_.add_estimate(estimate);
  matrices_.add_estimate(estimate);
  return estimate;
}

int64_t ShardedStore::owned_elements() const {
  int64_t elements = 0;
  for_each_trained([&](const Flat& flat) { elements += flat.owned.count; });
  return elements;
}

}  // namespace shardtune::shard
