#include "shard/owned_tiles.h"

#include <algorithm>

namespace shardtune::shard {
namespace {

using ops::DType;
using ops::Matrix;

}  // namespace

OwnedTiles::OwnedTiles(const StoreOptions& options, const Flats& flats, Transport& transport, ops::Arena& arena)
    : transport_(transport), on_disk_(options.offload == Offload::kDisk), state_(1) {
  const bool on_device = options.offload == Offload::kNone;
  const int64_t tile = options.on_gpu && on_device ? kGpuTileElements : kTileElements;
  int64_t longest = 0;
  for (const std::vector<Flat>& of_unit : flats) {
    for (const Flat& flat : of_unit) {
      if (!flat.layout.trained) continue;
      state_.resize(std::max(state_.size(), flat.state.size()));
      const bool in_tiles = on_disk_ || flat.layout.coded_state;
      for_each_range(flat.owned.count, in_tiles ? tile : flat.owned.count, [&](Range range) {
        stretches_.push_back({&flat, range});
        if (in_tiles) longest = std::max(longest, range.count);
      });
    }
  }
  arena.use_for(ops::Purpose::kTransfers);
  const int64_t coded =
      std::ranges::count_if(options.optimizer_state, [](const StateVector& vector) { return vector.code.has_value(); });
  if (coded > 0)
    decoded_ = arena.matrix(coded, longest, DType::kF32, on_device ? ops::Place::kDevice : ops::Place::kHost);
  if (!on_disk_) return;
  for (Staging& staging : staging_) {
    staging = {arena.matrix(1, longest, DType::kF32, ops::Place::kHost),
               arena.matrix(std::ssize(state_), longest, DType::kF32, ops::Place::kHost),
               arena.matrix(1, longest, DType::kBF16, ops::Place::kHost)};
  }
}

void OwnedTiles::walk(int64_t most_vectors, const Visitor& visit) {
  if (on_disk_) return walk_on_disk(most_vectors, visit);
  for (const Stretch& stretch : stretches_) {
    const auto& [flat, range] = stretch;
    const int64_t vectors = stretch.vectors(most_vectors);
    for (int64_t i = 0; i < vectors; ++i) state_[i] = in_code(flat->state_codes[i], range).of(flat->state[i].memory());
    offer(stretch, range.of(flat->owned_grads().memory()), vectors,
          flat->is_rounded() ? range.of(flat->owned_weights().memory()) : Matrix(), visit);
  }
}

void OwnedTiles::offer(const Stretch& stretch, const Matrix& grad, int64_t vectors, const Matrix& rounded,
                       const Visitor& visit) {
  offered_.assign(state_.begin(), state_.begin() + vectors);
  for (int64_t i = 0, row = 0; i < vectors; ++i) {
    const std::optional<ops::Code>& code = stretch.flat->state_codes[i];
    if (!code) continue;
    offered_[i] = decoded_.row_range(row++, 1).col_range(0, stretch.range.count);
    transport_.model.dequantise(*code, by_block(state_[i], code), by_block(offered_[i]));
  }
  visit({stretch.flat->layout, grad, offered_, rounded});
  for (int64_t i = 0; i < vectors; ++i) {
    const std::optional<ops::Code>& code = stretch.flat->state_codes[i];
    if (code) transport_.model.quantise(*code, by_block(offered_[i]), by_block(state_[i], code));
  }
}

void OwnedTiles::walk_on_disk(int64_t most_vectors, const Visitor& visit) {
  Lane& lane = transport_.gradients;
  // Calls body(storage, its first element, where the stretch is staged) for each vector.
  const auto for_each_vector = [most_vectors](const Stretch& stretch, const Staging& staging, const auto& body) {
    for (int64_t i = 0; i < stretch.vectors(most_vectors); ++i) {
      const Storage& storage = stretch.flat->state[i];
      const Range kept = in_code(stretch.flat->state_codes[i], stretch.range);
      body(storage, kept.first, as_vector(staging.state.row_range(i, 1), storage.type(), kept.count));
    }
  };
  // The jobs run in order, so a tile has left its staging before the next but one is read into it.
  const auto start_reading = [&](size_t index) {
    if (index == stretches_.size()) return Transfer();
    return transport_.start(lane, [&lane, for_each_vector, stretch = stretches_[index], staging = staging_[index % 2]] {
      stretch.flat->owned_grads().read(*lane.copier, stretch.range.first,
                                       staging.grad.col_range(0, stretch.range.count));
      for_each_vector(stretch, staging, [&](const Storage& storage, int64_t first, const Matrix& values) {
        storage.read(*lane.copier, first, values);
      });
    });
  };

  Transfer arrival = start_reading(0);
  for (size_t index = 0; index < stretches_.size(); ++index) {
    transport_.wait(std::exchange(arrival, start_reading(index + 1)));
    const Stretch& stretch = stretches_[index];
    const Staging& staging = staging_[index % 2];
    const Range filled{0, stretch.range.count};
    const Matrix rounded = stretch.flat->is_rounded() ? filled.of(staging.rounded) : Matrix();
    size_t next = 0;
    for_each_vector(stretch, staging, [&](const Storage&, int64_t, const Matrix& values) { state_[next++] = values; });
    offer(stretch, filled.of(staging.grad), stretch.vectors(most_vectors), rounded, visit);
    if (most_vectors == 0) continue;
    transport_.start(lane, [&lane, for_each_vector, stretch, staging, rounded] {
      for_each_vector(stretch, staging, [&](const Storage& storage, int64_t first, const Matrix& values) {
        storage.write(*lane.copier, first, values);
      });
      if (rounded) stretch.flat->owned_weights().write(*lane.copier, stretch.range.first, rounded);
    });
  }
  transport_.wait_for_all();
}

void OwnedTiles::add_estimate(TrafficEstimate& estimate) const {
  if (!on_disk_) return;
  // The norm and the update each read the gradient, and the update reads and writes the state.
  for (const auto& [flat, range] : stretches_) {
    int64_t words = 2 * range.count;
    for (const std::optional<ops::Code>& code : flat->state_codes) words += 2 * in_code(code, range).count;
    estimate.disk_bytes += words * bytes_of(DType::kF32) + (flat->is_rounded() ? 2 * range.count : 0);
  }
}

}  // namespace shardtune::shard
