#pragma once

#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <vector>

#include "base/worker.h"
#include "quorum/quorum_client.h"
#include "quorum/routing.h"
#include "shard/exchange_collectives.h"
#include "shard/sharded_store.h"

namespace shardtune::quorum {

// Sums one rank's gradients with those of the other replicas, wherever they keep them, and leaves the same bits on
// each. It works on a worker's thread, a unit at a time, in the order in which the backward pass completes them.
class Reduction {
 public:
  // Called on the worker. Waits for the quorum, and returns it if it is the one that the gradient was computed for.
  using Occasion = std::function<const Round*()>;

  // Gradients travel as `wire_type`, unless the store keeps exact sums of them. `map` is the store's. `kernels` are the
  // worker's, which must stop before this is destroyed.
  Reduction(shard::ShardedStore& store, const ShardMap& map, ops::Kernels& kernels, ops::DType wire_type,
            Worker& worker, std::stop_token leaving, std::function<void(const Round&)> on_tile);

  // Runs `compute`, which makes the gradients. If there is an `occasion`, the sum begins meanwhile.
  void accompany(const std::function<void()>& compute, const Occasion& occasion);

  // Returns when the gradients, which are whole at `computed`, are `scale` times their sum. Throws AttemptFailed.
  void finish(const Round& round, const ops::Mark& computed, float scale);

  // After the link has broken. Returns whether the gradients may have changed.
  bool abandon();

 private:
  // For up to `replicas`.
  struct Buffers {
    Buffers(int most_replicas, ops::DType wire_type, ops::Kernels& kernels, shard::Traffic& traffic);

    int replicas;
    ops::Arena arena;
    shard::ExchangeCollectives collectives;
    ops::Matrix staging;
  };

  // The store's thread may still call after a failed pass, and after this object has gone.
  struct Relay {
    void set(shard::GradientListener replacement);

    std::mutex mutex;
    shard::GradientListener listener;
  };

  void start(int64_t unit, const ops::Mark& computed, const Occasion& occasion, float scale);
  void await_started();
  void sum(int64_t unit, const Round& round, float scale);
  void sum_tile(const SumRoute& route, Link& link, Buffers& buffers, float scale);

  std::vector<shard::OwnedShard> shards_;
  std::vector<int64_t> unit_of_;  // By shard.
  ops::Kernels& kernels_;
  ops::DType wire_type_;
  Worker& worker_;
  std::stop_token leaving_;
  std::function<void(const Round&)> on_tile_;
  std::shared_ptr<Relay> relay_ = std::make_shared<Relay>();
  std::vector<int64_t> order_;  // Of the units.
  std::vector<std::future<void>> started_;

  // The worker's, until what was started has ended.
  bool has_begun_ = false;
  shard::Traffic traffic_;
  std::optional<Buffers> buffers_;
};

}  // namespace shardtune::quorum
