#include "shard/gradient_sink.h"

#include <algorithm>
#include <functional>

namespace shardtune::shard {
namespace {

using ops::DType;
using ops::Matrix;
using ops::Write;

bool is_whole_on_device(const Flat& flat) { return flat.grads.on_device() && !flat.layout.grads_sharded; }
bool writable_in_place(const Flat& flat) { return is_whole_on_device(flat) && flat.sums.size() == 0; }

// The most, over the units, of the elements of their trained flat buffers that `counts`.
template <typename Counts>
int64_t most_elements(const Flats& flats, const Counts& counts) {
  int64_t most = 0;
  for (const std::vector<Flat>& of_unit : flats) {
    int64_t elements = 0;
    for (const Flat& flat : of_unit) elements += flat.layout.trained && counts(flat) ? flat.layout.elements : 0;
    most = std::max(most, elements);
  }
  return most;
}

Write write_for(bool adds) { return adds ? Write::kAdd : Write::kOverwrite; }

}  // namespace

GradientSink::GradientSink(const StoreOptions& options, Flats& flats, Transport& transport, ops::Kernels& kernels,
                           ops::Arena& arena)
    : options_(options), flats_(flats), transport_(transport), kernels_(kernels) {
  arena.use_for(ops::Purpose::kTransfers);
  const int64_t staged = most_elements(flats, [](const Flat& flat) { return !writable_in_place(flat); });
  const int64_t largest = most_elements(flats, [](const Flat&) { return true; });
  // A second slot serves while the first one's gradient travels.
  const bool travels = most_elements(flats, std::not_fn(is_whole_on_device)) > 0;
  for (int i = 0; i < (options.overlap && travels ? 2 : 1); ++i)
    slots_.push_back({arena.matrix(1, staged, DType::kF32)});
  if (!options.fuse_grad_accumulation) unfused_ = arena.matrix(1, largest, DType::kF32);
  if (options.exact) {
    exact_.emplace(options, flats, transport, arena);
  } else if (options.offload != Offload::kNone) {
    // A rank's share of a bucket, and a tile for adding what is not sharded.
    const int64_t share = transport.gradients.collectives->bucket_share(transport.shard_group);
    const int64_t tile = options.on_gpu ? kGpuTileElements : kTileElements;
    staging_ =
        arena.matrix(1, std::min(largest, std::max(transport.shard_group.size() > 1 ? share : 0, tile)), DType::kF32);
  }
}

void GradientSink::begin_step(float scale, int64_t terms) {
  if (exact_) exact_->begin_step(terms);
  scale_ = scale;
  last_pass_ = false;
  next_turn_ = 0;
  for (std::vector<Flat>& of_unit : flats_) {
    for (Flat& flat : of_unit) flat.has_gradient = false;
  }
}

void GradientSink::lend(int unit, unit::UnitView& view) {
  const bool is_shared = options_.has_shared_gradients();
  const int turn = flats_[unit].front().unit->backward_turn;
  expect(!is_shared || turn >= next_turn_, "one pass to a step, with each gradient in its turn");
  next_turn_ = turn + 1;
  transport_.wait(slots_.front().departure);
  view.grad_write = Write::kOverwrite;
  int64_t staged = 0;
  int64_t apart = 0;
  for (Flat& flat : flats_[unit]) {
    if (!flat.layout.trained) continue;
    const int64_t count = flat.layout.elements;
    const bool in_place = writable_in_place(flat);
    const Matrix buffer =
        in_place ? flat.grads.memory() : slots_.front().memory.col_range(std::exchange(staged, staged + count), count);
    loans_.push_back(
        {&flat, buffer, unfused_ ? unfused_.col_range(std::exchange(apart, apart + count), count) : buffer});
    if (in_place && !unfused_ && flat.has_gradient) view.grad_write = Write::kAdd;
  }
  for (const Loan& loan : loans_) {
    loan.flat->lend(loan.lent, &unit::ParameterView::grad, view);
    if (writable_in_place(*loan.flat) && !unfused_) {
      // Activations or rounded weights may have lain here since the last step.
      if (!loan.flat->has_gradient && (is_shared || loan.flat->rounds_on_use))
        loan.flat->layout.zero_gaps(kernels_, loan.flat->layout.all(), loan.lent);
      continue;
    }
    // This memory still holds another unit's gradient.
    if (view.grad_write == Write::kAdd) {
      kernels_.zero(loan.lent);
    } else {
      loan.flat->layout.zero_gaps(kernels_, loan.flat->layout.all(), loan.lent);
    }
  }
}

void GradientSink::collect() {
  if (loans_.empty()) return;
  for (const Loan& loan : loans_) start_delivery(loan);
  loans_.clear();
  std::ranges::rotate(slots_, slots_.begin() + 1);
}

void GradientSink::start_delivery(const Loan& loan) {
  const bool adds = std::exchange(loan.flat->has_gradient, true);
  if (unfused_) {
    kernels_.copy(loan.lent, loan.buffer, write_for(adds && writable_in_place(*loan.flat)));
    transport_.traffic.unfused_bytes += std::ssize(loan.lent.bytes());
  }
  const bool is_stored = is_whole_on_device(*loan.flat);
  // On the model's threads, which are many, and which still have the gradient in their caches.
  if (exact_ && is_stored) exact_->add(*loan.flat, loan.buffer, write_for(adds));
  const bool reduces = last_pass_ && transport_.world.size() > 1;
  const bool is_awaited = last_pass_ && on_complete_;
  if (is_stored && !reduces && !is_awaited) return;
  const Delivery delivery{*loan.flat, loan.buffer, adds && !is_stored, last_pass_, scale_};
  const Transfer transfer = transport_.start(transport_.gradients, [this, delivery] {
    deliver(delivery);
    if (delivery.last && on_complete_) on_complete_(delivery.flat.trained_index, transport_.gradients.kernels->mark());
  });
  if (!is_stored) slots_.front().departure = transfer;
}

void GradientSink::finish() {
  if (exact_) exact_->finish();
}

// Calls change(values) on a range of the storage, which are read first if `read`.
template <typename Change>
void GradientSink::change_stored(const Storage& storage, Range range, bool read, const Change& change) const {
  if (storage.on_device()) return change(range.of(storage.memory()));
  const Matrix values = staging_.col_range(0, range.count);
  if (read) transport_.gradients.copy([&](ops::Kernels& kernels) { storage.read(kernels, range.first, values); });
  change(values);
  transport_.gradients.copy([&](ops::Kernels& kernels) { storage.write(kernels, range.first, values); });
}

void GradientSink::deliver(const Delivery& delivery) const {
  const Flat& flat = delivery.flat;
  if (exact_) {
    if (!is_whole_on_device(flat)) exact_->add(flat, delivery.whole, write_for(delivery.adds));
    if (delivery.last) exact_->reduce(flat);
    return;
  }
  // ZeRO-2 and 3.
  if (flat.layout.grads_sharded) return reduce(delivery, delivery.adds);

  // The others keep the whole gradient, and add what earlier passes have offloaded.
  Lane& lane = transport_.gradients;
  if (delivery.adds) {
    for_each_range(flat.layout.elements, staging_.cols, [&](Range range) {
      lane.copy(
          [&](ops::Kernels& kernels) { flat.grads.read(kernels, range.first, staging_.col_range(0, range.count)); });
      lane.kernels->copy(staging_.col_range(0, range.count), range.of(delivery.whole), Write::kAdd);
    });
  }
  // ZeRO-1, and then DDP.
  if (delivery.last && flat.layout.owners > 1) return reduce(delivery, /*adds=*/false);
  if (delivery.last) lane.collectives->all_reduce(transport_.all_copies(), delivery.whole, delivery.scale);
  if (!writable_in_place(flat)) lane.copy([&](ops::Kernels& kernels) { flat.grads.write(kernels, 0, delivery.whole); });
}

// Reduce-scatters into the owned shard, and after the last pass all-reduces that over HSDP's replicas.
void GradientSink::reduce(const Delivery& delivery, bool adds) const {
  Collectives& collectives = *transport_.gradients.collectives;
  const Storage storage = delivery.flat.owned_grads();
  for_each_range(delivery.flat.owned.count, collectives.bucket_share(transport_.shard_group), [&](Range part) {
    change_stored(storage, part, adds, [&](const Matrix& sum) {
      collectives.reduce_scatter(transport_.shard_group, delivery.whole, part, delivery.scale, sum, write_for(adds));
      if (delivery.last) collectives.all_reduce(transport_.replica_group, sum, 1);
    });
  });
}

void GradientSink::add_estimate(int64_t passes, TrafficEstimate& estimate) const {
  for (const std::vector<Flat>& of_unit : flats_) {
    for (const Flat& flat : of_unit) {
      const FlatLayout& layout = flat.layout;
      if (!layout.trained) continue;
      const int64_t copies = transport_.world.size() / layout.owners;
      const int64_t scatters = layout.owners == 1 ? 0 : layout.grads_sharded ? passes : 1;
      const int64_t words = exact_ ? ops::kFixedWords : 1;
      const int64_t sum_bytes = words * bytes_of(options_.reduce_type);
      const int64_t scattered_bytes = layout.grads_sharded ? bytes_of(options_.reduce_type) : sum_bytes;
      const int64_t summed = 2 * (copies - 1) * layout.shard_elements / copies * sum_bytes;
      estimate.network_bytes += scatters * (layout.owners - 1) * layout.shard_elements * scattered_bytes + summed;
      estimate.all_reduce_bytes += summed;
      estimate.sharding_collectives += scatters;
      if (flat.grads.on_device()) continue;
      // Each pass but the last writes what is kept and the next reads it back.
      int64_t moved = 2 * (passes - 1) * words * flat.kept_grads().count + flat.owned.count;
      // So does the last, before its sums become fp32.
      if (exact_) moved += 2 * words * flat.owned.count;
      (flat.grads.memory() ? estimate.host_bytes : estimate.disk_bytes) += moved * bytes_of(DType::kF32);
    }
  }
}

}  // namespace shardtune::shard
