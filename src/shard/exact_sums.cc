#include "shard/exact_sums.h"

#include <algorithm>
#include <ranges>

namespace shardtune::shard {

using ops::DType;
using ops::kFixedWords;
using ops::Matrix;
using ops::Write;

ExactSums::ExactSums(const StoreOptions& options, const Flats& flats, Transport& transport, ops::Arena& arena)
    : flats_(flats), transport_(transport) {
  expect(!options.on_gpu && !options.average_in_collective && options.reduce_type == DType::kF32,
         "exact sums on a CPU, of gradients as they are");
  const int64_t tile = std::min(longest_flat(flats, &FlatLayout::trained), kTileElements);
  arena.use_for(ops::Purpose::kTransfers);
  floats_ = arena.matrix(1, tile, DType::kF32);
  if (options.offload != Offload::kNone) staged_sums_ = arena.matrix(1, kFixedWords * tile, DType::kI32);
}

void ExactSums::begin_step(int64_t terms) {
  transport_.gradients.collectives->set_fixed_limit(ops::fixed_limit(terms));
  is_finished_ = false;
}

// Calls change(range of elements, their sums) on ranges of at most `length`. With kOverwrite those hold rubbish.
template <typename Change>
void ExactSums::change_sums(const Storage& sums, int64_t length, Write write, const Change& change) const {
  ops::Kernels& kernels = *transport_.gradients.kernels;
  for_each_range(sums.size() / kFixedWords, sums.on_device() ? length : std::min(length, floats_.cols),
                 [&](Range range) {
                   const Range words = in_fixed_point(range);
                   if (sums.on_device()) return change(range, words.of(sums.memory()));
                   const Matrix staged = staged_sums_.col_range(0, words.count);
                   if (write == Write::kAdd) sums.read(kernels, words.first, staged);
                   change(range, staged);
                   sums.write(kernels, words.first, staged);
                 });
}

void ExactSums::add(const Flat& flat, const Matrix& whole, Write write) const {
  Collectives& collectives = *transport_.gradients.collectives;
  if (flat.layout.grads_sharded) {
    comm::Group& owners = transport_.shard_group;
    return change_sums(flat.sums, collectives.bucket_share(owners), write, [&](Range part, const Matrix& sums) {
      collectives.reduce_scatter(owners, whole, part, 1, sums, write);
    });
  }
  change_sums(flat.sums, whole.cols, write, [&](Range part, const Matrix& sums) {
    ops::sum_fixed(std::array{part.of(whole)}, collectives.fixed_limit(), sums, write);
  });
}

void ExactSums::reduce(const Flat& flat) const {
  Collectives& collectives = *transport_.gradients.collectives;
  const Storage owned = flat.owned_sums();
  // ZeRO-1, whose sums are whole only if they are on the device.
  if (flat.layout.owners > 1 && !flat.layout.grads_sharded) {
    comm::Group& owners = transport_.shard_group;
    for_each_range(owned.size(), collectives.bucket_share(owners), [&](Range words) {
      collectives.reduce_scatter(owners, flat.sums.memory(), words, 1, words.of(owned.memory()), Write::kOverwrite);
    });
  }
  // DDP, or HSDP's replicas.
  comm::Group& copies = flat.layout.owners == 1 ? transport_.all_copies() : transport_.replica_group;
  if (copies.size() == 1) return;
  change_sums(owned, flat.owned.count, Write::kAdd,
              [&](Range /*part*/, const Matrix& sums) { collectives.all_reduce(copies, sums, 1); });
}

// The floats take half the room, so in rising order they overwrite only sums that have been read.
void ExactSums::finish() {
  if (std::exchange(is_finished_, true)) return;
  for (const Flat& flat : flats_ | std::views::join) {
    if (!flat.layout.trained) continue;
    const Storage sums = flat.owned_sums();
    for_each_range(flat.owned.count, floats_.cols, [&](Range range) {
      const Range words = in_fixed_point(range);
      const Matrix source = sums.memory() ? words.of(sums.memory()) : staged_sums_.col_range(0, words.count);
      if (!sums.memory()) sums.read(transport_.model, words.first, source);
      const Matrix floats = floats_.col_range(0, range.count);
      ops::fixed_to_float(source, floats);
      flat.owned_grads().write(transport_.model, range.first, floats);
    });
  }
}

}  // namespace shardtune::shard
