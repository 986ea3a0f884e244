#pragma once

#include <vector>

#include "comm/group.h"
#include "ops/memory.h"
#include "shard/layout.h"
#include "shard/traffic.h"

namespace shardtune::shard {

// Gathers and sums of vectors, a bucket at a time, in the types that the options give the wire. On a CPU all block; on
// a GPU they join the kernels' queue, and wait for it only if the group cannot reach the GPU's memory. Each element is
// summed once, by one rank, in fp32 and in the order of the ranks.
class Collectives {
 public:
  enum Use : uint8_t { kSums, kGathers };

  // No vector is longer than `longest`, and no group larger than `ranks`.
  Collectives(const StoreOptions& options, int64_t longest, int ranks, ops::Kernels& kernels, ops::Arena& arena,
              Traffic& traffic, Use use = kSums);

  // The elements of each rank's shard that one collective of `group` covers.
  int64_t bucket_share(const comm::Group& group) const;

  // `whole` has an equal shard for each rank, of which this rank's is filled. With `fp8` it is rounded like the rest.
  void all_gather(comm::Group& group, const ops::Matrix& whole, bool fp8);

  // `whole` has an equal shard for each rank. out = scale * the sum over ranks of `part` of this rank's shard, which is
  // at most a bucket's share. `out` may be that very part.
  void reduce_scatter(comm::Group& group, const ops::Matrix& whole, Range part, float scale, const ops::Matrix& out,
                      ops::Write write);

  // Leaves the same bits on every rank.
  void all_reduce(comm::Group& group, const ops::Matrix& values, float scale);

 private:
  using PartOf = std::function<ops::Matrix(int rank)>;

  void exchange(comm::Group& group, const PartOf& send, const PartOf& receive, std::atomic<int64_t>& sent_bytes);
  void exchange_through_host(comm::Group& group);
  void sum_parts(comm::Group& group, const PartOf& part_of, float scale, const ops::Matrix& out, ops::Write write);
  ops::Matrix staged(const ops::Matrix& staging, const comm::Group& group, int rank, ops::DType type,
                     int64_t count) const;

  int64_t bucket_;
  ops::DType reduce_type_;
  ops::Kernels& kernels_;
  Traffic& traffic_;
  ops::Matrix outgoing_;
  ops::Matrix incoming_;
  std::vector<ops::Matrix> terms_;
  std::vector<ops::Matrix> to_peers_;  // Of the exchange under way, by rank.
  std::vector<ops::Matrix> from_peers_;
  std::vector<std::vector<std::byte>> on_host_;
};

}  // namespace shardtune::shard
