#pragma once

#include <memory>

#include "base/worker.h"
#include "comm/group.h"
#include "shard/collectives.h"
#include "shard/flat.h"

namespace shardtune::shard {

// What moving weights and gradients takes. Transfers are plain blocking code, run in order on one thread beside the
// model's: every rank submits the same ones in the same order, so their collectives pair up.
// Only those jobs may use `kernels`, `collectives`, `tile` and, while any job is pending, the groups.
struct Transport {
  Transport(const StoreOptions& options, const Flats& flats, const ops::Kernels& model_kernels, ops::Arena& arena,
            comm::Group& all_ranks, Traffic& counters);

  // Runs `job` beside the model, or at once if overlap is off.
  Worker::Ticket start(std::function<void()> job);

  bool overlap;
  comm::Group& world;
  comm::Subgroup copy_group;     // The ranks that share this copy of the model.
  comm::Subgroup replica_group;  // The ranks that hold this rank's shards in the other copies.
  Traffic& traffic;
  std::unique_ptr<ops::Kernels> kernels;
  Collectives collectives;
  ops::Matrix tile;  // On the host.
  Worker worker;
};

}  // namespace shardtune::shard
