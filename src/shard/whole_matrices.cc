#include "shard/whole_matrices.h"

#include <algorithm>

#include "base/quantity.h"

namespace shardtune::shard {
namespace {

using ops::DType;
using ops::Matrix;

// The multiplications of X X^T, of its square, and of a product of that with X.
double cost_of(int64_t rows, int64_t cols) {
  const auto shorter = static_cast<double>(std::min(rows, cols));
  return shorter * shorter * (2 * static_cast<double>(std::max(rows, cols)) + shorter);
}

// So that a matrix is aligned alike in every batch.
int64_t padded(int64_t elements) { return round_up(elements, ops::kBlockElements); }

// Reads or writes vectors as if they were one, from start to end.
class PartsCursor {
 public:
  explicit PartsCursor(std::span<const Storage> parts) : rest_(parts) {
    for (const Storage& part : parts) left_ += part.size();
  }

  int64_t left() const { return left_; }

  void read(ops::Kernels& kernels, const Matrix& values) { advance(&Storage::read, kernels, values); }
  void write(ops::Kernels& kernels, const Matrix& values) { advance(&Storage::write, kernels, values); }

 private:
  void advance(decltype(&Storage::read) access, ops::Kernels& kernels, const Matrix& values) {
    for (int64_t done = 0; done < values.cols;) {
      const int64_t count = std::min(values.cols - done, rest_.front().size() - first_);
      (rest_.front().*access)(kernels, first_, values.col_range(done, count));
      done += count;
      first_ = (first_ + count) % rest_.front().size();
      if (first_ == 0) rest_ = rest_.subspan(1);
    }
    left_ -= values.cols;
  }

  std::span<const Storage> rest_;
  int64_t first_ = 0;  // In the first of those.
  int64_t left_ = 0;
};

}  // namespace

WholeMatrices::WholeMatrices(const StoreOptions& options, const Flats& flats, Transport& transport,
                             StorageAllocator& allocator, ops::Arena& arena)
    : transport_(transport),
      is_offloaded_(options.offload != Offload::kNone),
      has_state_(std::ranges::count(options.optimizer_state, true, &StateVector::only_for_matrices) > 0) {
  for (const std::vector<Flat>& of_unit : flats) {
    for (const Flat& flat : of_unit) {
      if (flat.layout.whole_matrices) flats_.push_back(&flat);
    }
  }
  if (flats_.empty()) return;

  std::vector<Member> members;
  int64_t all = 0;
  int64_t largest = 0;
  int64_t side = 0;
  for (const Flat* flat : flats_) {
    for (const Piece& piece : flat->layout.parameters) {
      const unit::Parameter& parameter = flat->unit->parameters[piece.parameter];
      const int64_t rows = parameter.shape[parameter.shape.size() - 2];
      const int64_t size = rows * parameter.cols();
      for (int64_t first = 0; first < piece.count; first += size)
        members.push_back({flat, piece.offset + first, rows, parameter.cols()});
      all += piece.count / size * padded(size);
      largest = std::max(largest, padded(size));
      side = std::max(side, std::min(rows, parameter.cols()));
    }
  }

  const int ranks = transport.world.size();
  const int64_t tile = options.on_gpu ? kGpuTileElements : kTileElements;
  const int64_t batch = std::max(largest, std::min(tile, padded(ceil_div(all, ranks))));
  batch_ = allocator.make_in(ops::Place::kDevice, ops::Purpose::kWorkspace, batch, DType::kF32);
  arena.use_for(ops::Purpose::kWorkspace);
  room_ = {arena.matrix(1, batch, DType::kF32), arena.matrix(2, padded(side * side), options.compute)};
  if (ranks > 1 || is_offloaded_) {
    arena.use_for(ops::Purpose::kTransfers);
    outgoing_ = arena.matrix(1, std::min(tile, batch), DType::kF32);
    incoming_ = arena.matrix(1, std::min(tile, batch), DType::kF32);
  }
  if (arena.is_real()) rounds_ = schedule(std::move(members));
}

// The dearest matrix that is left goes to the worker that has least to do. A round ends when that one is full.
std::vector<WholeMatrices::Round> WholeMatrices::schedule(std::vector<Member> members) const {
  std::ranges::stable_sort(members, std::greater(), [](const Member& of) { return cost_of(of.rows, of.cols); });
  std::vector<Round> rounds;
  for (auto next = members.begin(); next != members.end();) {
    Round& round = rounds.emplace_back(transport_.world.size());
    std::vector<double> costs(round.size());
    for (; next != members.end(); ++next) {
      const auto worker = std::ranges::min_element(costs) - costs.begin();
      Batch& batch = round[worker];
      next->offset = batch.empty() ? 0 : batch.back().offset + padded(batch.back().size());
      if (next->offset + next->size() > batch_.size()) break;
      batch.push_back(*next);
      costs[worker] += cost_of(next->rows, next->cols);
    }
  }
  return rounds;
}

void WholeMatrices::change_gradients(const MatrixSteps& steps) {
  change_shards(steps);
  std::vector<Matrix> grads;
  for (const Round& round : rounds_) {
    move(round, Direction::kToWorkers);
    grads.clear();
    for (const Member& member : round[transport_.world.rank()])
      grads.push_back(batch_.memory().col_range(member.offset, member.size()).shaped(member.rows, member.cols));
    if (!grads.empty()) steps.on_whole(grads, room_);
    move(round, Direction::kToOwners);
  }
  // The host reads offloaded gradients next.
  if (is_offloaded_) transport_.model.finish();
}

void WholeMatrices::change_shards(const MatrixSteps& steps) {
  ops::Kernels& kernels = transport_.model;
  for (const Flat* flat : flats_) {
    const Storage grads = flat->owned_grads();
    for_each_range(grads.size(), is_offloaded_ ? outgoing_.cols : batch_.size(), [&](Range range) {
      if (!is_offloaded_)
        return steps.on_shard(range.of(grads.memory()), has_state_ ? range.of(flat->state[1].memory()) : Matrix());
      const Matrix grad = outgoing_.col_range(0, range.count);
      const Matrix vector = has_state_ ? incoming_.col_range(0, range.count) : Matrix();
      grads.read(kernels, range.first, grad);
      if (vector) flat->state[1].read(kernels, range.first, vector);
      steps.on_shard(grad, vector);
      grads.write(kernels, range.first, grad);
      if (vector) flat->state[1].write(kernels, range.first, vector);
    });
  }
}

// At each distance around the ring, every rank sends to one other and receives from one.
void WholeMatrices::move(const Round& round, Direction direction) {
  const int rank = transport_.world.rank();
  const int ranks = transport_.world.size();
  const bool gathers = direction == Direction::kToWorkers;
  const Parts in_batch = parts_of(round, rank, rank, direction, /*at_worker=*/true);
  const Parts owned = parts_of(round, rank, rank, direction, /*at_worker=*/false);
  for (size_t i = 0; i < owned.size(); ++i)
    (owned[i].*(gathers ? &Storage::read : &Storage::write))(transport_.model, 0, in_batch[i].memory());

  for (int distance = 1; distance < ranks; ++distance) {
    const int to = (rank + distance) % ranks;
    const int from = (rank + ranks - distance) % ranks;
    const auto for_worker = [&](int worker) { return parts_of(round, worker, rank, direction, /*at_worker=*/false); };
    const auto for_owner = [&](int owner) { return parts_of(round, rank, owner, direction, /*at_worker=*/true); };
    send_and_receive(to, gathers ? for_worker(to) : for_owner(to), from, gathers ? for_owner(from) : for_worker(from));
  }
}

// What passes between a worker and an owner, where it lies on either. A worker reads its own copy of the model, and
// writes to all of them.
WholeMatrices::Parts WholeMatrices::parts_of(const Round& round, int worker, int owner, Direction direction,
                                             bool at_worker) const {
  Parts parts;
  for (const Member& member : round[worker]) {
    const FlatLayout& layout = member.flat->layout;
    if (direction == Direction::kToWorkers && owner / layout.owners != worker / layout.owners) continue;
    const Range owned = layout.owned_by(owner % layout.owners);
    const int64_t first = std::max(member.first, owned.first);
    const int64_t count = std::min(member.first + member.size(), owned.first + owned.count) - first;
    if (count <= 0) continue;
    parts.push_back(at_worker ? batch_.part({member.offset + first - member.first, count})
                              : member.flat->owned_grads().part({first - owned.first, count}));
  }
  return parts;
}

// A tile at a time.
void WholeMatrices::send_and_receive(int to, const Parts& sent, int from, const Parts& received) {
  Lane& lane = transport_.gradients;
  PartsCursor source(sent);
  PartsCursor destination(received);
  while (source.left() > 0 || destination.left() > 0) {
    const Matrix outgoing = outgoing_.col_range(0, std::min(source.left(), outgoing_.cols));
    const Matrix incoming = incoming_.col_range(0, std::min(destination.left(), incoming_.cols));
    source.read(transport_.model, outgoing);
    transport_.wait(transport_.start(
        lane, [&] { lane.collectives->send_and_receive(transport_.all_copies(), to, outgoing, from, incoming); }));
    destination.write(transport_.model, incoming);
  }
}

// For the average rank.
void WholeMatrices::add_estimate(TrafficEstimate& estimate) const {
  constexpr int64_t kFloat = bytes_of(DType::kF32);
  const int64_t ranks = transport_.world.size();
  for (const Flat* flat : flats_) {
    const int64_t owners = flat->layout.owners;
    const int64_t shard = flat->owned.count;
    const int64_t worked_on = flat->layout.elements / ranks;
    estimate.network_bytes += (worked_on * (owners - 1) / owners + worked_on * (ranks - 1) / owners) * kFloat;
    if (!is_offloaded_) continue;
    // `change_shards` reads and writes each vector, and then the gradient leaves for the workers and comes back.
    const int64_t moved = (has_state_ ? 4 : 2) * shard + worked_on + shard;
    (flat->grads.memory() ? estimate.host_bytes : estimate.disk_bytes) += moved * kFloat;
  }
}

}  // namespace shardtune::shard
