#pragma once

#include <map>
#include <memory>

#include "shard/collectives.h"
#include "shard/flat.h"

namespace shardtune::shard {

// By the group whose ranks each one joins. In a plan they are null.
using Communicators = std::map<const comm::Group*, std::unique_ptr<comm::DeviceCollectives>>;

// NCCL's own collectives, which the host does not wait for. A bucket is a whole flat buffer unless the options give a
// size. It takes one call, and at most two kernels beside it, however many ranks there are. NCCL sums in the wire's
// type, and in an order of its own.
class NcclCollectives final : public Collectives {
 public:
  // For the vectors of `flats`, in groups of at most `ranks`. Each group of several must be among `communicators`.
  NcclCollectives(const StoreOptions& options, const Flats& flats, int ranks, const Communicators& communicators,
                  ops::Kernels& kernels, ops::Arena& arena, Traffic& traffic, Use use);

  void all_gather(comm::Group& group, const ops::Matrix& own, const ops::Matrix& whole, bool fp8) override;
  void reduce_scatter(comm::Group& group, const ops::Matrix& whole, Range part, float scale, const ops::Matrix& out,
                      ops::Write write) override;
  void all_reduce(comm::Group& group, const ops::Matrix& values, float scale) override;
  void send_and_receive(comm::Group& group, int to, const ops::Matrix& sent, int from,
                        const ops::Matrix& received) override;

 private:
  void gather_bytes(comm::Group& group, const ops::Matrix& own, const ops::Matrix& whole);
  void finish_sum(const ops::Matrix& sum, float scale, const ops::Matrix& out, ops::Write write);

  template <typename Call>
  void enqueue(const comm::Group& group, const Call& call);

  ops::DType reduce_type_;
  const Communicators& communicators_;
  ops::Kernels& kernels_;
  Traffic& traffic_;
  ops::Matrix staging_;  // For a bucket that has another type on the wire, or whose ranks' parts lie apart.
  ops::Matrix packed_;   // For a whole flat buffer in fp8.
};

}  // namespace shardtune::shard
