#include "shard/sharded_store.h"

#include <algorithm>
#include <cmath>

namespace shardtune::shard {
namespace {

using ops::DType;
using ops::Matrix;
using ops::Write;

constexpr int64_t kTileElements = 1 << 20;

// Cuts `piece` into tiles, and calls body(first element in the tensor, offset in the shard, count).
template <typename Body>
void for_each_tile(const unit::Parameter& parameter, const Piece& piece, const Body& body) {
  for (int64_t done = 0; done < piece.count; done += kTileElements) {
    body(parameter.first_element() + piece.first + done, piece.offset + done,
         std::min(kTileElements, piece.count - done));
  }
}

Matrix vector_in(std::byte* memory, DType type, ops::Place place, int64_t count) {
  return {memory, type, place, 1, count, count};
}

Matrix shard_of(const Matrix& whole, const FlatLayout& layout, int rank) {
  return whole.col_range(rank * layout.shard_elements, layout.shard_elements);
}

}  // namespace

ShardedStore::ShardedStore(std::span<const unit::Unit> units, const StoreOptions& options, ops::Kernels& kernels,
                           comm::Group& group)
    : units_(units), kernels_(kernels), group_(group), arena_(kernels) {
  int64_t most_weight_bytes = 0;
  int64_t largest_trained_shard = 0;
  for (const unit::Unit& unit : units) {
    std::vector<Flat>& flats = flats_.emplace_back();
    int64_t weight_bytes = 0;
    for (const FlatLayout& layout : lay_out(unit, options.compute, group.size())) {
      const int64_t shard = layout.shard_elements;
      Flat& flat = flats.emplace_back(layout, arena_.matrix(1, shard, layout.type));
      weight_bytes += layout.elements * bytes_of(layout.type);
      flat.master = flat.weights;
      if (!layout.trained) continue;
      if (layout.type != DType::kF32) flat.master = arena_.matrix(1, shard, DType::kF32);
      flat.grad = arena_.matrix(1, shard, DType::kF32);
      flat.state = arena_.matrix(options.optimizer_vectors, shard, DType::kF32);
      largest_trained_shard = std::max(largest_trained_shard, shard);
    }
    most_weight_bytes = std::max(most_weight_bytes, weight_bytes);
  }
  if (group.size() == 1) return;
  for (GatherSlot& slot : gathers_) slot.memory = arena_.matrix(1, most_weight_bytes / 4, DType::kF32);
  for (ReduceSlot& slot : reductions_) {
    slot.own = arena_.matrix(1, group.size() * largest_trained_shard, DType::kF32);
    slot.received = arena_.matrix(group.size() - 1, largest_trained_shard, DType::kF32);
  }
}

void ShardedStore::load(const TileCallback& read) {
  const ops::Allocation staging = ops::allocate_host(kTileElements * bytes_of(DType::kF32));
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    for (const Flat& flat : flats_[unit]) {
      for (const Piece& piece : flat.layout.pieces_of(group_.rank())) {
        const unit::Parameter& parameter = units_[unit].parameters[piece.parameter];
        for_each_tile(parameter, piece, [&](int64_t first, int64_t offset, int64_t count) {
          const Matrix values = vector_in(staging.get(), parameter.stored, ops::Place::kHost, count);
          read(parameter, first, values);
          kernels_.copy(values, flat.master.col_range(offset, count));
        });
      }
      if (flat.master.data != flat.weights.data) kernels_.copy(flat.master, flat.weights);
    }
  }
  for (GatherSlot& slot : gathers_) slot.unit = -1;
}

void ShardedStore::stream_trained(const TileCallback& write) {
  const ops::Allocation staging = ops::allocate_host(kTileElements * bytes_of(DType::kF32));
  const int rank = group_.rank();
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    const Flat* flat = trained_flat(unit);
    for (int owner = 0; flat != nullptr && owner < group_.size(); ++owner) {
      for (const Piece& piece : flat->layout.pieces_of(owner)) {
        const unit::Parameter& parameter = units_[unit].parameters[piece.parameter];
        for_each_tile(parameter, piece, [&](int64_t first, int64_t offset, int64_t count) {
          const Matrix values = vector_in(staging.get(), DType::kF32, ops::Place::kHost, count);
          if (rank == owner) kernels_.copy(flat->master.col_range(offset, count), values);
          group_
              .exchange([&](int peer) {
                if (rank == owner && peer == 0) return comm::Exchange{.send = values.bytes()};
                if (rank == 0 && peer == owner) return comm::Exchange{.receive = values.bytes()};
                return comm::Exchange{};
              })
              .wait();
          if (rank == 0) write(parameter, first, values);
        });
      }
    }
  }
}

// Calls body(flat, its whole weights in the slot) for each flat buffer of the unit.
template <typename Body>
void ShardedStore::for_each_whole(int unit, const GatherSlot& slot, const Body& body) {
  std::byte* memory = slot.memory.data;
  for (const Flat& flat : flats_[unit]) {
    const Matrix whole = vector_in(memory, flat.layout.type, ops::Place::kDevice, flat.layout.elements);
    body(flat, whole);
    memory += whole.bytes().size();
  }
}

void ShardedStore::begin_pass(std::span<const unit::Visit> visits) {
  expect(visits_.empty(), "the pass before to have ended");
  visits_ = visits;
}

const unit::UnitView& ShardedStore::acquire(int unit) {
  expect(!visits_.empty() && visits_.front().unit == unit, "the visit that was announced");
  const unit::Visit& visit = visits_.front();
  view_.parameters.assign(units_[unit].parameters.size(), {});
  if (group_.size() == 1) {
    for (const Flat& flat : flats_[unit]) {
      if (visit.weights) set_views(flat, flat.weights, &unit::ParameterView::weight);
    }
  } else if (visit.weights) {
    GatherSlot& slot = start_gather(unit, nullptr);
    prefetch(&slot);
    for (comm::Event& arrival : slot.arrivals) arrival.wait();
    for_each_whole(unit, slot, [&](const Flat& flat, const Matrix& whole) {
      set_views(flat, whole, &unit::ParameterView::weight);
    });
  }
  if (Flat* flat = visit.gradients ? trained_flat(unit) : nullptr) lend_gradient(*flat);
  return view_;
}

void ShardedStore::release() {
  visits_ = visits_.subspan(1);
  ReduceSlot& written = reductions_[0];
  if (written.flat == nullptr) return;
  written.arrival = group_.exchange([&](int peer) {
    return comm::Exchange{shard_of(written.own, written.flat->layout, peer).bytes(),
                          received_from(written, peer).bytes()};
  });
  finish_reduction(reductions_[1]);
  std::swap(reductions_[0], reductions_[1]);
}

void ShardedStore::end_pass() {
  expect(visits_.empty(), "every announced visit to have been made");
  finish_reduction(reductions_[1]);
}

void ShardedStore::drop_gradients() {
  for (std::vector<Flat>& flats : flats_) {
    for (Flat& flat : flats) flat.has_gradient = false;
  }
}

double ShardedStore::gradient_norm() {
  ops::ExactSum own;
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    const Flat* flat = trained_flat(unit);
    if (flat == nullptr) continue;
    expect(flat->has_gradient, "a gradient for every trained unit");
    kernels_.sum_squares(flat->grad, own);
  }
  ops::ExactSum all;
  for (const ops::ExactSum& part : group_.gather(own)) all.add(part);
  return std::sqrt(all.value());
}

void ShardedStore::update(const std::function<void(const OwnedTile&)>& optimizer) {
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    if (const Flat* flat = trained_flat(unit)) {
      optimizer({flat->master, flat->grad, flat->state, flat->layout.type == DType::kF32 ? Matrix() : flat->weights});
    }
  }
  for (GatherSlot& slot : gathers_) slot.unit = -1;
}

// The slot that holds the unit, or will once its arrivals have been waited for.
ShardedStore::GatherSlot& ShardedStore::start_gather(int unit, const GatherSlot* in_use) {
  for (GatherSlot& slot : gathers_) {
    if (slot.unit == unit) return slot;
  }
  GatherSlot& slot = gathers_[in_use == gathers_.data() ? 1 : 0];
  slot.unit = unit;
  slot.arrivals.clear();
  for_each_whole(unit, slot, [&](const Flat& flat, const Matrix& whole) {
    slot.arrivals.push_back(group_.exchange(
        [&](int peer) { return comm::Exchange{flat.weights.bytes(), shard_of(whole, flat.layout, peer).bytes()}; }));
    kernels_.copy(flat.weights, shard_of(whole, flat.layout, group_.rank()));
  });
  return slot;
}

void ShardedStore::prefetch(const GatherSlot* in_use) {
  const std::span later = visits_.subspan(1);
  const auto next = std::ranges::find_if(later, &unit::Visit::weights);
  if (next != later.end()) start_gather(next->unit, in_use);
}

void ShardedStore::set_views(const Flat& flat, const Matrix& whole, Matrix unit::ParameterView::* member) {
  const unit::Unit& unit = units_[visits_.front().unit];
  for (const Piece& piece : flat.layout.parameters) {
    const unit::Parameter& parameter = unit.parameters[piece.parameter];
    view_.parameters[piece.parameter].*member =
        whole.col_range(piece.offset, piece.count).shaped(parameter.rows, parameter.cols());
  }
}

ShardedStore::Flat* ShardedStore::trained_flat(int unit) {
  const auto found = std::ranges::find_if(flats_[unit], [](const Flat& flat) { return flat.layout.trained; });
  return found == flats_[unit].end() ? nullptr : &*found;
}

void ShardedStore::lend_gradient(Flat& flat) {
  if (group_.size() == 1) {
    view_.grad_write = std::exchange(flat.has_gradient, true) ? Write::kAdd : Write::kOverwrite;
    set_views(flat, flat.grad, &unit::ParameterView::grad);
    return;
  }
  ReduceSlot& slot = reductions_[0];
  slot.flat = &flat;
  view_.grad_write = Write::kOverwrite;
  set_views(flat, slot.own, &unit::ParameterView::grad);
  // The gaps between parameters still hold another unit's gradient.
  int64_t next = flat.layout.elements;
  for (auto piece = flat.layout.parameters.rbegin(); piece != flat.layout.parameters.rend(); ++piece) {
    const int64_t end = piece->offset + piece->count;
    kernels_.zero(slot.own.col_range(end, next - end));
    next = piece->offset;
  }
}

Matrix ShardedStore::received_from(const ReduceSlot& slot, int peer) const {
  return slot.received.row_range(peer < group_.rank() ? peer : peer - 1, 1)
      .col_range(0, slot.flat->layout.shard_elements);
}

// Each element is summed here once, by its owner, in the order of the ranks.
void ShardedStore::finish_reduction(ReduceSlot& slot) {
  if (slot.flat == nullptr) return;
  slot.arrival.wait();
  Flat& flat = *slot.flat;
  for (int rank = 0; rank < group_.size(); ++rank) {
    const Matrix part = rank == group_.rank() ? shard_of(slot.own, flat.layout, rank) : received_from(slot, rank);
    kernels_.copy(part, flat.grad, std::exchange(flat.has_gradient, true) ? Write::kAdd : Write::kOverwrite);
  }
  slot.flat = nullptr;
}

}  // namespace shardtune::shard
