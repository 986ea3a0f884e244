#pragma once

#include "quorum/options.h"
#include "train/prepared_run.h"

// From a recipe and the environment to a replica.
namespace shardtune::training {

// Takes what the recipe leaves open from TORCHFT_LIGHTHOUSE and REPLICA_GROUP_ID. A replica that has a name and no
// `output` gets a folder of its own. Throws InputError.
recipe::Recipe with_replica_settings(recipe::Recipe recipe);

// Throws InputError for settings that cannot work together, and warns of those that would do nothing.
void check_replica_settings(const recipe::Recipe& recipe, const launch::Launch& launch);

// Whether the run is a replica that must ask for matmuls whose bits do not depend on its threads.
bool needs_same_matmuls_as_peers(const PreparedRun& run);

quorum::ReplicaOptions replica_options(const PreparedRun& run, const shard::ShardedStore& store);

}  // namespace shardtune::training
