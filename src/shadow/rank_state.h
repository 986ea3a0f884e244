#pragma once

#include <map>
#include <memory>
#include <vector>

#include "optim/options.h"
#include "shadow/channel.h"
#include "shard/sharded_store.h"

namespace shardtune::shadow {

// What one thread needs to read a store.
struct Staging {
  explicit Staging(const ops::Kernels& model_kernels);

  std::unique_ptr<ops::Kernels> kernels;
  ops::Allocation memory;
  ops::Matrix words;   // For a tile, which may be in fixed point,
  ops::Matrix floats;  // and for that in fp32.
};

// A rank's store in the terms of a schema. Ranks that have the same values share them out, as for a checkpoint.
class RankState {
 public:
  RankState(const shard::ShardedStore& store, const optim::OptimizerOptions& optimizer, bool portable, int rank);

  const Schema& schema() const { return schema_; }
  const std::vector<Range>& claim() const { return claim_; }
  size_t shards() const { return shards_.size(); }

  // The tensor of a range that the store asks for, and the range's first word in that tensor's vector.
  std::pair<int, int64_t> locate(const shard::StateRange& range) const;

  // If it `gives_up` the state, its memory goes back to the system as it is sent, and the store holds zeros.
  void send_state(Channel& channel, std::span<const Range> wanted, Staging& staging, bool gives_up) const;

  // Exact sums are in fixed point `before_norm`.
  void send_gradient(Channel& channel, size_t shard, Staging& staging, bool before_norm) const;

  // A step may change the carried values before it commits. So they are noted with its gradient, are sent in a
  // gradient's place, and count as state from the commit on.
  void note_carried();
  void send_noted_carried(Channel& channel) const;
  void commit_carried() { carried_ = noted_carried_; }

 private:
  // Part of the claim.
  struct Piece {
    Slice slice;
    int64_t offset;  // In the shard.
  };

  // Of a trained parameter.
  struct Home {
    int tensor;
    size_t shard;
    int64_t offset;  // From the shard's start, which it may lie before.
  };

  Schema find_homes(const optim::OptimizerOptions& optimizer, bool portable, int rank);

  const shard::ShardedStore& store_;
  std::vector<shard::OwnedShard> shards_;
  std::map<const unit::Parameter*, Home> homes_;
  Schema schema_;
  std::vector<std::vector<Piece>> pieces_;  // By shard.
  std::vector<Range> claim_;
  Slice carried_slice_;  // Empty but on rank 0, like the next two.
  std::vector<float> carried_;
  std::vector<float> noted_carried_;
};

}  // namespace shardtune::shadow
