#include "shard/owned_tiles.h"

namespace shardtune::shard {

using ops::DType;
using ops::Matrix;

OwnedTiles::OwnedTiles(const StoreOptions& options, const Flats& flats, Transport& transport, ops::Arena& arena)
    : transport_(transport), on_disk_(options.offload == Offload::kDisk), state_(1 + options.optimizer_vectors) {
  int64_t longest = 0;
  for (const std::vector<Flat>& of_unit : flats) {
    for (const Flat& flat : of_unit) {
      if (!flat.layout.trained) continue;
      for_each_range(flat.owned.count, on_disk_ ? kTileElements : flat.owned.count, [&](Range range) {
        stretches_.push_back({&flat, range});
        longest = std::max(longest, range.count);
      });
    }
  }
  if (!on_disk_) return;
  arena.use_for(ops::Purpose::kTransfers);
  for (Staging& staging : staging_) {
    staging = {arena.matrix(1, longest, DType::kF32, ops::Place::kHost),
               arena.matrix(std::ssize(state_), longest, DType::kF32, ops::Place::kHost),
               arena.matrix(1, longest, DType::kBF16, ops::Place::kHost)};
  }
}

void OwnedTiles::walk(bool update, const Visitor& visit) {
  if (on_disk_) return walk_on_disk(update, visit);
  for (const auto& [flat, range] : stretches_) {
    for (size_t i = 0; i < state_.size(); ++i) state_[i] = flat->state[i].memory();
    visit({flat->layout, flat->owned_grads().memory(), state_,
           flat->is_rounded() ? flat->owned_weights().memory() : Matrix()});
  }
}

void OwnedTiles::walk_on_disk(bool update, const Visitor& visit) {
  ops::Kernels& kernels = *transport_.kernels;
  const int64_t vectors = update ? std::ssize(state_) : 0;
  // The jobs run in order, so a tile has left its staging before the next but one is read into it.
  const auto start_reading = [&](size_t index) {
    if (index == stretches_.size()) return Worker::Ticket();
    return transport_.start([&kernels, vectors, stretch = stretches_[index], staging = staging_[index % 2]] {
      const Range filled{0, stretch.range.count};
      stretch.flat->owned_grads().read(kernels, stretch.range.first, filled.of(staging.grad));
      for (int64_t i = 0; i < vectors; ++i) {
        stretch.flat->state[i].read(kernels, stretch.range.first, filled.of(staging.state.row_range(i, 1)));
      }
    });
  };

  Worker::Ticket arrival = start_reading(0);
  for (size_t index = 0; index < stretches_.size(); ++index) {
    transport_.worker.wait(std::exchange(arrival, start_reading(index + 1)));
    const Stretch& stretch = stretches_[index];
    const Staging& staging = staging_[index % 2];
    const Range filled{0, stretch.range.count};
    const Matrix rounded = stretch.flat->is_rounded() ? filled.of(staging.rounded) : Matrix();
    for (int64_t i = 0; i < vectors; ++i) state_[i] = filled.of(staging.state.row_range(i, 1));
    visit({stretch.flat->layout, filled.of(staging.grad), std::span(state_).first(vectors), rounded});
    if (!update) continue;
    transport_.start([&kernels, vectors, stretch, rounded, state = filled.of(staging.state)] {
      for (int64_t i = 0; i < vectors; ++i)
        stretch.flat->state[i].write(kernels, stretch.range.first, state.row_range(i, 1));
      if (rounded) stretch.flat->owned_weights().write(kernels, stretch.range.first, rounded);
    });
  }
  transport_.worker.wait_for_all();
}

void OwnedTiles::add_estimate(TrafficEstimate& estimate) const {
  if (!on_disk_) return;
  // The norm and the update each read the gradient, and the update reads and writes the state.
  for (const auto& [flat, range] : stretches_) {
    estimate.disk_bytes +=
        range.count * ((2 + 2 * std::ssize(state_)) * bytes_of(DType::kF32) + (flat->is_rounded() ? 2 : 0));
  }
}

}  // namespace shardtune::shard
