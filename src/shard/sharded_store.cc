#include "shard/sharded_store.h"

#include <algorithm>
#include <cmath>

namespace shardtune::shard {
namespace {

using ops::DType;
using ops::Matrix;

Flats place_units(std::span<const unit::Unit> units, const StoreOptions& options, const comm::Group& world,
                  Homes& homes) {
  expect(world.size() % options.replicas == 0, "replicas that divide the ranks");
  const int ranks = world.size() / options.replicas;
  Flats flats(units.size());
  for (size_t i = 0; i < units.size(); ++i) {
    for (FlatLayout& layout : lay_out(units[i], options, ranks)) {
      flats[i].emplace_back(units[i], std::move(layout), world.rank() % ranks, options, homes);
    }
  }
  return flats;
}

// Host memory for a tile, for as long as a load or a save takes.
struct HostTile {
  Matrix as(DType type, int64_t count) const { return {memory.get(), type, ops::Place::kHost, 1, count, count}; }

  ops::Allocation memory = ops::allocate_host(kTileElements * bytes_of(DType::kF32));
};

}  // namespace

ShardedStore::ShardedStore(std::span<const unit::Unit> units, const StoreOptions& options, ops::Kernels& kernels,
                           ops::Arena& arena, comm::Group& world)
    : options_(options),
      kernels_(kernels),
      homes_(options, arena, traffic_),
      flats_(place_units(units, options, world, homes_)),
      transport_(options, flats_, kernels, arena, world, traffic_),
      weights_(options, flats_, transport_, arena),
      gradients_(options, flats_, transport_, kernels, arena),
      owned_(options, flats_, transport_, arena) {}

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

void ShardedStore::load(const TileCallback& start, const StateReader& saved) {
  const HostTile tile;
  const auto fill = [&](const Flat& flat, const TileCallback& read, std::optional<DType> type, Range range,
                        const Home& home, const Home* rounded) {
    for_each_range(range.count, kTileElements, [&](Range part) {
      const Matrix values = tile.as(home.type(), part.count);
      flat.read_parameters(read, type, {range.first + part.first, part.count}, values, transport_.tile, kernels_);
      home.write(kernels_, part.first, values);
      if (rounded == nullptr) return;
      const Matrix narrow = as_vector(transport_.tile, rounded->type(), part.count);
      kernels_.copy(values, narrow);
      rounded->write(kernels_, part.first, narrow);
    });
  };

  for (const std::vector<Flat>& of_unit : flats_) {
    for (const Flat& flat : of_unit) {
      if (!flat.layout.trained && !flat.streamed)
        fill(flat, start, std::nullopt, flat.kept_weights(), flat.weights, nullptr);
    }
  }
  for_each_trained([&](const Flat& flat) {
    const Home owned_weights = flat.owned_weights();
    const Home* rounded = flat.is_rounded() ? &owned_weights : nullptr;
    if (!saved) return fill(flat, start, std::nullopt, flat.owned, flat.state[0], rounded);
    for (int vector = 0; vector < std::ssize(flat.state); ++vector) {
      const auto read = [&](const unit::Parameter& parameter, int64_t first, const Matrix& values) {
        saved({&parameter, vector, first, values.cols}, values);
      };
      fill(flat, read, DType::kF32, flat.owned, flat.state[vector], vector == 0 ? rounded : nullptr);
    }
  });
  weights_.set_source(start);
  weights_.forget();
}

void ShardedStore::stream_trained(const TileCallback& write) {
  if (transport_.replica_group.rank() != 0) return;
  const HostTile tile;
  comm::Group& group = transport_.copy_group;
  const int rank = group.rank();
  for_each_trained([&](const Flat& flat) {
    for (int owner = 0; owner < flat.layout.owners; ++owner) {
      for (const Piece& piece : flat.layout.pieces_in(flat.layout.owned_by(owner))) {
        const unit::Parameter& parameter = flat.unit->parameters[piece.parameter];
        for_each_range(piece.count, kTileElements, [&](Range part) {
          const Matrix values = tile.as(DType::kF32, part.count);
          if (rank == owner) flat.state[0].read(kernels_, piece.offset + part.first, values);
          const auto to_rank_0 = [&](int peer) {
            if (rank == owner && peer == 0) return comm::Exchange{.send = values.bytes()};
            return rank == 0 && peer == owner ? comm::Exchange{.receive = values.bytes()} : comm::Exchange{};
          };
          group.exchange(to_rank_0).wait();
          if (rank == 0) write(parameter, parameter.first_element() + piece.first + part.first, values);
        });
      }
    }
  });
}

std::vector<StateRange> ShardedStore::state_to_save() const {
  std::vector<StateRange> ranges;
  if (transport_.replica_group.rank() != 0) return ranges;
  for_each_trained([&](const Flat& flat) {
    if (transport_.copy_group.rank() >= flat.layout.owners) return;
    for (int vector = 0; vector < std::ssize(flat.state); ++vector) {
      for (const Piece& piece : flat.layout.pieces_in(flat.owned)) {
        const unit::Parameter& parameter = flat.unit->parameters[piece.parameter];
        ranges.push_back({&parameter, vector, parameter.first_element() + piece.first, piece.count});
      }
    }
  });
  return ranges;
}

void ShardedStore::read_state(const StateRange& range, const Matrix& values, ops::Kernels& kernels) const {
  for_each_trained([&](const Flat& flat) {
    for (const Piece& piece : flat.layout.parameters) {
      if (&flat.unit->parameters[piece.parameter] != range.parameter) continue;
      const int64_t in_flat = piece.offset + range.first_element - range.parameter->first_element();
      flat.state[range.vector].read(kernels, in_flat - flat.owned.first, values);
    }
  });
}

std::vector<OwnedShard> ShardedStore::owned_shards() const {
  std::vector<OwnedShard> shards;
  for_each_trained([&](const Flat& flat) { shards.push_back({flat.layout, flat.owned_grads(), flat.state}); });
  return shards;
}

double ShardedStore::begin_step(double count) {
  const bool averages = options_.average_in_collective && transport_.world.size() > 1;
  gradients_.begin_step(averages ? static_cast<float>(1 / count) : 1);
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
  transport_.worker.wait_for_all();
}

double ShardedStore::gradient_norm() {
  for_each_trained([](const Flat& flat) { expect(flat.has_gradient, "a gradient for every trained weight"); });
  // What every rank holds whole is counted once, and so is what the replicas hold alike.
  ops::ExactSum all;
  ops::ExactSum sharded;
  owned_.read_gradients(
      [&](const OwnedTile& tile) { kernels_.sum_squares(tile.grad, tile.layout.owners == 1 ? all : sharded); });
  for (const ops::ExactSum& part : transport_.copy_group.gather(sharded)) all.add(part);
  return std::sqrt(all.value());
}

void ShardedStore::update(const OwnedTiles::Visitor& optimizer) {
  owned_.update(optimizer);
  weights_.forget();
}

TrafficEstimate ShardedStore::estimate_traffic(std::span<const unit::Visit> visits, int64_t passes) const {
  TrafficEstimate estimate;
  weights_.add_estimate(visits, passes, estimate);
  gradients_.add_estimate(passes, estimate);
  owned_.add_estimate(estimate);
  return estimate;
}

int64_t ShardedStore::owned_elements() const {
  int64_t elements = 0;
  for_each_trained([&](const Flat& flat) { elements += flat.owned.count; });
  return elements;
}

}  // namespace shardtune::shard
