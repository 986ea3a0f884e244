#include "plan/gpu_cluster.h"

#include <algorithm>
#include <numeric>

namespace shardtune::planning {
namespace {

// The context and the kernels that it has loaded. NCCL's issue 1685 reports 1.06 GB on an H100, with NCCL set up.
constexpr int64_t kCudaContextBytes = int64_t{1} << 30;
// NCCL's issue 964 reports 544 to 688 MB for each on A100s, and faster links take more. By its issue 864 that stops
// growing beyond two hosts, unless ranks send to each other in pairs, which ours do not.
constexpr int64_t kCommunicatorBytes = int64_t{1} << 30;

// Per second and GPU, in each direction. The first is what NCCL reaches over an H100's NVLink (its issue 864). The
// second is a card of 200 Gb/s for each GPU, and also what all-gathers reached between 256 H100s (its issue 1218).
constexpr double kWithinHostBytes = 350e9;
constexpr double kBetweenHostsBytes = 25e9;
// For each step around a ring: NCCL's own figures for large messages (graph/tuning.cc).
constexpr double kWithinHostLatency = 3.4e-6;
constexpr double kBetweenHostsLatency = 10e-6;

// Of the shorter of computing and communicating. NCCL's kernels take some of the GPU, and nothing hides the first
// gather or the last reduction.
constexpr double kShareNotHidden = 0.25;

// Over `members` ranks that are `stride` apart.
class Ring {
 public:
  Ring(int members, int stride, const Machine& machine) : members_(members) {
    const int span = members * stride;
    const int per_host = machine.local_ranks;
    const bool is_within_host = per_host >= machine.ranks || per_host % span == 0;
    per_host_ = is_within_host ? members : std::max(std::gcd(span, per_host) / stride, 1);
  }

  bool leaves_host() const { return per_host_ < members_; }

  // For what each member sends. NCCL runs a ring through the card of each member on a host, so their rates add up.
  double seconds_for(int64_t bytes) const {
    const double rate = leaves_host() ? std::min(kWithinHostBytes, per_host_ * kBetweenHostsBytes) : kWithinHostBytes;
    return static_cast<double>(bytes) / rate;
  }

  // Of one all-gather or reduce-scatter.
  double latency() const {
    const int crossings = members_ / per_host_ - 1;
    return (members_ - 1 - crossings) * kWithinHostLatency + crossings * kBetweenHostsLatency;
  }

 private:
  int members_;
  int per_host_;
};

int ranks_sharing_a_copy(const shard::StoreOptions& store, const Machine& machine) {
  return store.strategy == shard::Strategy::kNoShard ? 1 : machine.ranks / store.replicas;
}

// As shard/transport.h makes them: one for gathers and one for sums, one between the copies, and one of all ranks for
// what is kept whole or sent to an optimizer whole.
int communicators(const shard::StoreOptions& store, const Machine& machine) {
  if (machine.ranks == 1) return 0;
  if (ranks_sharing_a_copy(store, machine) == 1) return 1;
  if (store.replicas == 1) return 2;
  return store.keep_whole.empty() && !store.whole_matrices ? 3 : 4;
}

}  // namespace

int64_t gpu_library_bytes(const shard::StoreOptions& store, const Machine& machine) {
  return kCudaContextBytes + communicators(store, machine) * kCommunicatorBytes;
}

double gpu_network_seconds(const shard::TrafficEstimate& traffic, const shard::StoreOptions& store,
                           const Machine& machine) {
  const int owners = ranks_sharing_a_copy(store, machine);
  const Ring in_copy(owners, 1, machine);
  const Ring across_copies(machine.ranks / owners, owners, machine);
  const double sharding = in_copy.seconds_for(traffic.network_bytes - traffic.all_reduce_bytes) +
                          static_cast<double>(traffic.sharding_collectives) * in_copy.latency();
  // Where a ring's latency would matter, NCCL all-reduces over a tree.
  const double summing = across_copies.seconds_for(traffic.all_reduce_bytes);
  const bool share_links = in_copy.leaves_host() == across_copies.leaves_host();
  return share_links ? sharding + summing : std::max(sharding, summing);
}

double gpu_step_seconds(double network_seconds, double other_seconds, bool overlap) {
  const auto [shorter, longer] = std::minmax(network_seconds, other_seconds);
  return longer + (overlap ? kShareNotHidden : 1) * shorter;
}

}  // namespace shardtune::planning
