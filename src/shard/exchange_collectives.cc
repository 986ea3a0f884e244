#include "shard/exchange_collectives.h"

#include <algorithm>

#include "base/quantity.h"
#include "shard/storage.h"

namespace shardtune::shard {

using ops::DType;
using ops::kBlockElements;
using ops::Matrix;
using ops::Write;

constexpr int64_t kUsualBucketElements = int64_t{4} << 20;

ExchangeCollectives::ExchangeCollectives(const StoreOptions& options, int64_t longest, int ranks, ops::Kernels& kernels,
                                         ops::Arena& arena, Traffic& traffic, Use use)
    : Collectives(options.bucket_elements.value_or(kUsualBucketElements), longest, ranks),
      reduce_type_(options.reduce_type),
      kernels_(kernels),
      traffic_(traffic) {
  if (ranks == 1 || (use == kGathers && options.gather_type != GatherType::kFp8)) return;
  arena.use_for(ops::Purpose::kTransfers);
  incoming_ = arena.matrix(1, most_in_a_bucket(), use == kSums ? reduce_type_ : DType::kBF16);
  if (use == kSums && reduce_type_ != DType::kF32) outgoing_ = arena.matrix(1, most_in_a_bucket(), reduce_type_);
}

void ExchangeCollectives::all_gather(comm::Group& group, const Matrix& own, const Matrix& whole, bool fp8) {
  const int64_t shard = whole.cols / group.size();
  const Matrix own_place = whole.col_range(group.rank() * shard, shard);
  if (own.data != own_place.data) kernels_.start_copy(own, own_place);
  for_each_range(shard, bucket_share(group), [&](Range part) {
    const PartOf part_of = [&](int rank) { return whole.col_range(rank * shard + part.first, part.count); };
    if (!fp8) return exchange(group, [&](int) { return part_of(group.rank()); }, part_of, traffic_.gather_bytes);

    const int64_t blocks = part.count / kBlockElements;
    const PartOf packed = [&](int rank) {
      return staged(incoming_, group, rank, DType::kI32, blocks * ops::kFp8BlockWords)
          .shaped(blocks, ops::kFp8BlockWords);
    };
    kernels_.encode_fp8(part_of(group.rank()).shaped(blocks, kBlockElements), packed(group.rank()));
    exchange(group, [&](int) { return packed(group.rank()); }, packed, traffic_.gather_bytes);
    for (int rank = 0; rank < group.size(); ++rank)
      kernels_.decode_fp8(packed(rank), part_of(rank).shaped(blocks, kBlockElements));
  });
}

void ExchangeCollectives::reduce_scatter(comm::Group& group, const Matrix& whole, Range part, float scale,
                                         const Matrix& out, Write write) {
  const int64_t shard = whole.cols / group.size();
  sum_parts(group, [&](int rank) { return whole.col_range(rank * shard + part.first, part.count); }, scale, out, write);
}

void ExchangeCollectives::all_reduce(comm::Group& group, const Matrix& values, float scale) {
  if (group.size() == 1) return;
  for_each_range(values.cols, bucket_share(group) * group.size(), [&](Range bucket) {
    const int64_t share = round_up(ceil_div(bucket.count, group.size()), kBlockElements);
    const PartOf part_of = [&](int rank) {
      const int64_t first = std::min(rank * share, bucket.count);
      return values.col_range(bucket.first + first, std::min(share, bucket.count - first));
    };
    const bool narrow = reduce_type_ != DType::kF32;
    const PartOf on_wire = [&](int rank) {
      return narrow ? staged(incoming_, group, rank, reduce_type_, part_of(rank).cols) : part_of(rank);
    };
    sum_parts(group, part_of, scale, on_wire(group.rank()), Write::kOverwrite);
    exchange(group, [&](int) { return on_wire(group.rank()); }, on_wire, traffic_.reduce_bytes);
    for (int rank = 0; narrow && rank < group.size(); ++rank) kernels_.copy(on_wire(rank), part_of(rank));
  });
}

void ExchangeCollectives::send_and_receive(comm::Group& group, int to, const Matrix& sent, int from,
                                           const Matrix& received) {
  exchange(
      group, [&](int peer) { return peer == to ? sent : Matrix(); },
      [&](int peer) { return peer == from ? received : Matrix(); }, traffic_.reduce_bytes);
}

void ExchangeCollectives::exchange(comm::Group& group, const PartOf& send, const PartOf& receive,
                                   std::atomic<int64_t>& sent_bytes) {
  ++traffic_.collectives;
  to_peers_.assign(group.size(), {});
  from_peers_.assign(group.size(), {});
  for (int peer = 0; peer < group.size(); ++peer) {
    if (peer == group.rank()) continue;
    to_peers_[peer] = send(peer);
    from_peers_[peer] = receive(peer);
    sent_bytes += std::ssize(to_peers_[peer].bytes());
  }
  if (!kernels_.is_on_host()) return exchange_through_host(group);
  group.exchange([&](int peer) { return comm::Exchange{to_peers_[peer].bytes(), from_peers_[peer].bytes()}; }).wait();
}

void ExchangeCollectives::exchange_through_host(comm::Group& group) {
  on_host_.resize(2 * to_peers_.size());
  const auto twin = [&](Matrix vector, int index) {
    on_host_[index].resize(vector.bytes().size());
    vector.data = on_host_[index].data();
    vector.place = ops::Place::kHost;
    return vector;
  };
  for (int peer = 0; peer < group.size(); ++peer) kernels_.copy(to_peers_[peer], twin(to_peers_[peer], peer));
  group
      .exchange([&](int peer) {
        return comm::Exchange{on_host_[peer], twin(from_peers_[peer], group.size() + peer).bytes()};
      })
      .wait();
  for (int peer = 0; peer < group.size(); ++peer)
    kernels_.copy(twin(from_peers_[peer], group.size() + peer), from_peers_[peer]);
}

// Sends each rank its part, and sums what comes for this one.
void ExchangeCollectives::sum_parts(comm::Group& group, const PartOf& part_of, float scale, const Matrix& out,
                                    Write write) {
  const Matrix own = part_of(group.rank());
  const bool is_fixed = out.type == DType::kI32;
  expect(!is_fixed || (scale == 1 && reduce_type_ == DType::kF32), "sums in fixed point to travel as they are");
  const DType on_wire = is_fixed ? own.type : reduce_type_;
  const PartOf received = [&](int rank) { return staged(incoming_, group, rank, on_wire, own.cols); };
  const PartOf sent = [&](int rank) {
    if (reduce_type_ == DType::kF32) return part_of(rank);
    const Matrix rounded = staged(outgoing_, group, rank, reduce_type_, part_of(rank).cols);
    kernels_.copy(part_of(rank), rounded);
    return rounded;
  };
  exchange(group, sent, received, traffic_.reduce_bytes);
  terms_.clear();
  for (int rank = 0; rank < group.size(); ++rank) terms_.push_back(rank == group.rank() ? own : received(rank));
  if (is_fixed) return ops::sum_fixed(terms_, fixed_limit(), out, write);
  kernels_.sum(terms_, scale, out, write);
  if (scale != 1) traffic_.averaged_elements += own.cols;
}

Matrix ExchangeCollectives::staged(const Matrix& staging, const comm::Group& group, int rank, DType type,
                                   int64_t count) const {
  const int64_t share = bucket_share(group);
  return as_vector(staging.col_range(rank * share, share), type, count);
}

}  // namespace shardtune::shard
