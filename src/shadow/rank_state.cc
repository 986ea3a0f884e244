#include "shadow/rank_state.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/quantity.h"
#include "optim/optimizer.h"

namespace shardtune::shadow {
namespace {

using ops::DType;
using ops::Matrix;

constexpr int64_t kSentAtOnce = 1 << 18;
constexpr int64_t kWordBytes = ops::bytes_of(DType::kF32);

int64_t in_whole_blocks(int64_t elements) { return round_up(elements, ops::kBlockElements); }

// Words of a storage, where they lie if the host can touch that.
Matrix words_of(const shard::Storage& storage, Range words, Staging& staging) {
  if (storage.memory() && (!storage.on_device() || staging.kernels->is_on_host())) return words.of(storage.memory());
  const Matrix staged = shard::as_vector(staging.words, storage.type(), words.count);
  storage.read(*staging.kernels, words.first, staged);
  return staged;
}

void give_back_pages(std::span<std::byte> bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* start = bytes.data();
  size_t length = bytes.size();
  if (std::align(page, page, start, length) != nullptr) madvise(start, length / page * page, MADV_DONTNEED);
}

}  // namespace

Staging::Staging(const ops::Kernels& model_kernels)
    : kernels(model_kernels.another()), memory(ops::allocate_host((ops::kFixedWords + 1) * kSentAtOnce * kWordBytes)) {
  constexpr int64_t kWords = ops::kFixedWords * kSentAtOnce;
  words = {memory.get(), DType::kI32, ops::Place::kHost, 1, kWords, kWords};
  floats = {memory.get() + kWords * kWordBytes, DType::kF32, ops::Place::kHost, 1, kSentAtOnce, kSentAtOnce};
}

RankState::RankState(const shard::ShardedStore& store, const optim::OptimizerOptions& optimizer, bool portable,
                     int rank)
    : store_(store), shards_(store.owned_shards()), schema_(find_homes(optimizer, portable, rank)), pieces_(shards()) {
  for (const shard::StateRange& range : store.state_to_save()) {
    if (range.vector != 0) continue;
    const auto [tensor, first] = locate(range);
    // The gaps between a store's parameters hold zeros, which an update leaves alone.
    const Slice slice{tensor, {first, in_whole_blocks(range.count)}};
    claim_.push_back(schema_.range_of(slice));
    if (const auto home = homes_.find(range.parameter); home != homes_.end()) {
      pieces_[home->second.shard].push_back({slice, home->second.offset + first});
    } else {
      carried_slice_ = slice;
    }
  }
  claim_ = merged(std::move(claim_));
  noted_carried_.resize(carried_slice_.range.count);
}

// The tensors are in the order of the model's units and of their parameters, which no layout changes.
Schema RankState::find_homes(const optim::OptimizerOptions& optimizer, bool portable, int rank) {
  std::vector<Tensor> tensors;
  for (size_t index = 0; index < shards(); ++index) {
    const shard::FlatLayout& layout = shards_[index].layout;
    const std::vector<unit::Parameter>& parameters = shards_[index].unit.parameters;
    if (index == 0 || &shards_[index].unit != &shards_[index - 1].unit) {
      for (const unit::Parameter& parameter : parameters) {
        if (!parameter.trained) continue;
        homes_[&parameter].tensor = static_cast<int>(tensors.size());
        tensors.emplace_back();
      }
    }
    expect(!layout.whole_matrices, "an optimizer that treats each weight by itself");
    for (const shard::Piece& piece : layout.parameters) {
      Home& home = homes_.at(&parameters[piece.parameter]);
      home.shard = index;
      home.offset = piece.offset - layout.owned_by(rank % layout.owners).first;
      tensors[home.tensor] = {in_whole_blocks(piece.count), layout.coded_state, layout.second_rate};
    }
  }
  if (!store_.carried().empty())
    tensors.push_back({.elements = in_whole_blocks(std::ssize(store_.carried())), .is_carried = true});
  std::vector<std::optional<ops::Code>> codes;
  for (const shard::StateVector& vector : optim::optimizer_state(optimizer)) codes.push_back(vector.code);
  return {std::move(tensors), std::move(codes), portable};
}

std::pair<int, int64_t> RankState::locate(const shard::StateRange& range) const {
  const auto home = homes_.find(range.parameter);
  if (home == homes_.end()) return {static_cast<int>(homes_.size()), range.first_element};
  const int tensor = home->second.tensor;
  const Range start = shard::in_code(schema_.code_of(tensor, range.vector), {range.parameter->first_element(), 0});
  return {tensor, range.first_element - start.first};
}

void RankState::send_state(Channel& channel, std::span<const Range> wanted, Staging& staging, bool gives_up) const {
  store_.await_state(*staging.kernels);
  staging.kernels->finish();
  // Calls body(slice, the elements of `own` before it) on the wanted tiles.
  const auto for_each_tile = [&](const Slice& own, const auto& body) {
    const Range whole = schema_.range_of(own);
    for (const Range& range : wanted) {
      const Range shared = overlap(whole, range);
      shard::for_each_range(shared.count, kSentAtOnce, [&](Range tile) {
        const int64_t skipped = shared.first - whole.first + tile.first;
        body(Slice{own.tensor, {own.range.first + skipped, tile.count}}, skipped);
      });
    }
  };
  for (size_t index = 0; index < shards(); ++index) {
    for (const Piece& piece : pieces_[index]) {
      for_each_tile(piece.slice, [&](const Slice& tile, int64_t skipped) {
        for (int vector = 0; vector < schema_.gradient(); ++vector) {
          const shard::Storage& storage = shards_[index].state[vector];
          const Range words =
              shard::in_code(schema_.code_of(tile.tensor, vector), {piece.offset + skipped, tile.range.count});
          const std::span<std::byte> bytes = words_of(storage, words, staging).bytes();
          channel.write(schema_.bytes_of(tile, vector).first, bytes);
          // Beside a GPU the host's memory is pinned.
          if (gives_up && storage.memory() && staging.kernels->is_on_host()) give_back_pages(bytes);
        }
      });
    }
  }
  for_each_tile(carried_slice_, [&](const Slice& tile, int64_t skipped) {
    channel.write(schema_.bytes_of(tile, 0).first,
                  std::as_bytes(std::span(carried_).subspan(skipped, tile.range.count)));
  });
}

void RankState::send_gradient(Channel& channel, size_t shard, Staging& staging, bool before_norm) const {
  const shard::OwnedShard& owned = shards_[shard];
  const auto gradient_of = [&](Range elements) {
    if (!before_norm || owned.sums.size() == 0) return words_of(owned.grads, elements, staging);
    const Matrix floats = staging.floats.col_range(0, elements.count);
    ops::fixed_to_float(words_of(owned.sums, shard::in_fixed_point(elements), staging), floats);
    return floats;
  };
  for (const auto& [slice, offset] : pieces_[shard]) {
    const int64_t place = schema_.bytes_of(slice, schema_.gradient()).first;
    shard::for_each_range(slice.range.count, kSentAtOnce, [&](Range tile) {
      channel.write(place + tile.first * kWordBytes, gradient_of({offset + tile.first, tile.count}).bytes());
    });
  }
}

void RankState::note_carried() {
  if (!noted_carried_.empty()) std::ranges::copy(store_.carried(), noted_carried_.begin());
}

void RankState::send_noted_carried(Channel& channel) const {
  if (noted_carried_.empty()) return;
  channel.write(schema_.bytes_of(carried_slice_, schema_.gradient()).first, std::as_bytes(std::span(noted_carried_)));
}

}  // namespace shardtune::shadow
