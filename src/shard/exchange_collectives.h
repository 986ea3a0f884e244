#pragma once

#include <vector>

#include "ops/memory.h"
#include "shard/collectives.h"
#include "shard/traffic.h"

namespace shardtune::shard {

// Collectives made of a group's exchanges, all of which block. Each element is summed once, by one rank: in fp32 and in
// the order of the ranks, or in fixed point. A GPU's vectors go through the host, as they do between replicas under a
// lighthouse.
class ExchangeCollectives final : public Collectives {
 public:
  // No vector is longer than `longest`, and no group larger than `ranks`.
  ExchangeCollectives(const StoreOptions& options, int64_t longest, int ranks, ops::Kernels& kernels, ops::Arena& arena,
                      Traffic& traffic, Use use = kSums);

  void all_gather(comm::Group& group, const ops::Matrix& own, const ops::Matrix& whole, bool fp8) override;
  void reduce_scatter(comm::Group& group, const ops::Matrix& whole, Range part, float scale, const ops::Matrix& out,
                      ops::Write write) override;
  void all_reduce(comm::Group& group, const ops::Matrix& values, float scale) override;
  void send_and_receive(comm::Group& group, int to, const ops::Matrix& sent, int from,
                        const ops::Matrix& received) override;

 private:
  using PartOf = std::function<ops::Matrix(int rank)>;

  void exchange(comm::Group& group, const PartOf& send, const PartOf& receive, std::atomic<int64_t>& sent_bytes);
  void exchange_through_host(comm::Group& group);
  void sum_parts(comm::Group& group, const PartOf& part_of, float scale, const ops::Matrix& out, ops::Write write);
  ops::Matrix staged(const ops::Matrix& staging, const comm::Group& group, int rank, ops::DType type,
                     int64_t count) const;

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
