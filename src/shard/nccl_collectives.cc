#include "shard/nccl_collectives.h"

#include <algorithm>
#include <limits>

namespace shardtune::shard {
namespace {

using ops::DType;
using ops::kBlockElements;
using ops::kFp8BlockWords;
using ops::Matrix;
using ops::Write;

comm::Element element_of(DType type) { return type == DType::kF32 ? comm::Element::kF32 : comm::Element::kBF16; }

// [ranks, part.count]: that part of each rank's shard.
Matrix part_of_each_shard(const Matrix& whole, const comm::Group& group, Range part) {
  return part.of(whole.shaped(group.size(), whole.cols / group.size()));
}

}  // namespace

NcclCollectives::NcclCollectives(const StoreOptions& options, const Flats& flats, int ranks,
                                 const Communicators& communicators, ops::Kernels& kernels, ops::Arena& arena,
                                 Traffic& traffic, Use use)
    : Collectives(options.bucket_elements.value_or(std::numeric_limits<int64_t>::max()), longest_flat(flats), ranks),
      reduce_type_(options.reduce_type),
      communicators_(communicators),
      kernels_(kernels),
      traffic_(traffic) {
  if (ranks == 1) return;
  const bool narrows = use == kSums && reduce_type_ != DType::kF32;
  const int64_t staged = longest_flat(flats, [&](const FlatLayout& layout) {
    const bool may_be_cut = layout.owners > 1 && options.bucket_elements &&
                            layout.elements + ranks * kBlockElements > *options.bucket_elements;
    return (use == kGathers || layout.trained) && (narrows || may_be_cut);
  });
  const int64_t in_fp8 = use == kGathers ? longest_flat(flats, &FlatLayout::fp8) : 0;
  arena.use_for(ops::Purpose::kTransfers);
  if (staged > 0)
    staging_ = arena.matrix(1, std::min(staged, most_in_a_bucket()), use == kSums ? reduce_type_ : DType::kI32);
  if (in_fp8 > 0) packed_ = arena.matrix(in_fp8 / kBlockElements, kFp8BlockWords, DType::kI32);
}

template <typename Call>
void NcclCollectives::enqueue(const comm::Group& group, const Call& call) {
  ++traffic_.collectives;
  kernels_.enqueue([&] { call(*communicators_.at(&group)); });
}

void NcclCollectives::all_gather(comm::Group& group, const Matrix& own, const Matrix& whole, bool fp8) {
  if (!fp8) return gather_bytes(group, own, whole);
  const int64_t blocks = own.cols / kBlockElements;
  const Matrix packed = packed_.top(blocks * group.size());
  const Matrix own_packed = packed.row_range(blocks * group.rank(), blocks);
  kernels_.encode_fp8(by_block(own), own_packed);
  gather_bytes(group, own_packed.flat(), packed.flat());
  kernels_.decode_fp8(packed, by_block(whole));
}

void NcclCollectives::gather_bytes(comm::Group& group, const Matrix& own, const Matrix& whole) {
  for_each_range(own.cols, bucket_share(group), [&](Range part) {
    const bool is_whole = part.count == own.cols;
    const Matrix bucket = is_whole ? whole : as_vector(staging_, whole.type, group.size() * part.count);
    enqueue(group, [&](comm::DeviceCollectives& nccl) { nccl.all_gather(part.of(own).bytes(), bucket.bytes()); });
    if (!is_whole) kernels_.copy(bucket.shaped(group.size(), part.count), part_of_each_shard(whole, group, part));
  });
  traffic_.gather_bytes += (group.size() - 1) * std::ssize(own.bytes());
}

void NcclCollectives::reduce_scatter(comm::Group& group, const Matrix& whole, Range part, float scale,
                                     const Matrix& out, Write write) {
  Matrix bucket = part_of_each_shard(whole, group, part);
  if (!bucket.contiguous() || reduce_type_ != DType::kF32) {
    const Matrix staged = staging_.shaped(group.size(), part.count);
    kernels_.copy(std::exchange(bucket, staged), staged);
  }
  const bool is_final = reduce_type_ == DType::kF32 && write == Write::kOverwrite;
  const Matrix sum = is_final ? out : bucket.row_range(group.rank(), 1);
  enqueue(group, [&](comm::DeviceCollectives& nccl) {
    nccl.reduce_scatter(bucket.bytes(), sum.bytes(), element_of(reduce_type_));
  });
  finish_sum(sum, scale, out, write);
  traffic_.reduce_bytes += (group.size() - 1) * std::ssize(sum.bytes());
}

void NcclCollectives::all_reduce(comm::Group& group, const Matrix& values, float scale) {
  if (group.size() == 1) return;
  for_each_range(values.cols, bucket_share(group) * group.size(), [&](Range bucket) {
    const bool narrows = reduce_type_ != DType::kF32;
    const Matrix sum = narrows ? staging_.col_range(0, bucket.count) : bucket.of(values);
    if (narrows) kernels_.copy(bucket.of(values), sum);
    enqueue(group, [&](comm::DeviceCollectives& nccl) { nccl.all_reduce(sum.bytes(), element_of(reduce_type_)); });
    finish_sum(sum, scale, bucket.of(values), Write::kOverwrite);
    // As a ring sends them.
    traffic_.reduce_bytes += std::ssize(sum.bytes()) * 2 * (group.size() - 1) / group.size();
  });
}

void NcclCollectives::send_and_receive(comm::Group& group, int to, const Matrix& sent, int from,
                                       const Matrix& received) {
  enqueue(group,
          [&](comm::DeviceCollectives& nccl) { nccl.send_and_receive(to, sent.bytes(), from, received.bytes()); });
  traffic_.reduce_bytes += std::ssize(sent.bytes());
}

// Scales, widens and adds in one kernel, if NCCL has left any of those to do.
void NcclCollectives::finish_sum(const Matrix& sum, float scale, const Matrix& out, Write write) {
  if (sum.data != out.data || scale != 1) kernels_.sum(std::span(&sum, 1), scale, out, write);
  if (scale != 1) traffic_.averaged_elements += out.cols;
}

}  // namespace shardtune::shard
