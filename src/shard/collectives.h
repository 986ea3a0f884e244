#pragma once

#include <algorithm>

#include "comm/group.h"
#include "shard/layout.h"

namespace shardtune::shard {

// Gathers and sums of vectors, a bucket at a time, in the types that the options give the wire. A store on CPUs has
// those of exchange_collectives.h, and one on GPUs those of nccl_collectives.h. They join the queue of their kernels.
class Collectives {
 public:
  enum Use : uint8_t { kSums, kGathers };

  virtual ~Collectives() = default;

  // The elements of each rank's shard that one collective of `group` covers. However small the bucket, it is a block.
  int64_t bucket_share(const comm::Group& group) const {
    return std::max<int64_t>(bucket_ / group.size() / ops::kBlockElements, 1) * ops::kBlockElements;
  }

  // `whole` has an equal shard for each rank. `own` is this rank's, and may lie at its place in `whole`. With `fp8` it
  // arrives there rounded like the rest.
  virtual void all_gather(comm::Group& group, const ops::Matrix& own, const ops::Matrix& whole, bool fp8) = 0;

  // On CPUs the `out` of the next two may be in fixed point, if `scale` is 1. What they sum is then so too, or it is
  // fp32 and is rounded within this limit.
  void set_fixed_limit(double limit) { fixed_limit_ = limit; }
  double fixed_limit() const { return fixed_limit_; }

  // `whole` has an equal shard for each rank. out = scale * the sum over ranks of `part` of this rank's shard, which is
  // at most a bucket's share. `out` may be that very part, which otherwise may be left with rubbish.
  virtual void reduce_scatter(comm::Group& group, const ops::Matrix& whole, Range part, float scale,
                              const ops::Matrix& out, ops::Write write) = 0;

  // Leaves the same bits on every rank.
  virtual void all_reduce(comm::Group& group, const ops::Matrix& values, float scale) = 0;

  // Between pairs of ranks, which must agree on the lengths. Either vector may be empty.
  virtual void send_and_receive(comm::Group& group, int to, const ops::Matrix& sent, int from,
                                const ops::Matrix& received) = 0;

 protected:
  // No vector is longer than `longest`, and no group larger than `ranks`.
  Collectives(int64_t bucket_elements, int64_t longest, int ranks)
      : bucket_(std::min(bucket_elements, longest + ranks * ops::kBlockElements)),
        most_in_a_bucket_(std::max(bucket_, ranks * ops::kBlockElements)) {}

  int64_t most_in_a_bucket() const { return most_in_a_bucket_; }

 private:
  int64_t bucket_;
  int64_t most_in_a_bucket_;
  double fixed_limit_ = 0;
};

}  // namespace shardtune::shard
