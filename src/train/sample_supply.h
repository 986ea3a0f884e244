#pragma once

#include <functional>
#include <vector>

#include "plan/engine.h"
#include "train/prepared_run.h"

namespace shardtune::training {

// A run's samples with their noise keys and, where the model cannot be its own reference, the log-probabilities that it
// gave them before step 1. Those are kept in the store's carried values: two for each training sample and then for each
// validation sample, with 0 for "not computed". Every rank makes the same calls.
class SampleSupply {
 public:
  static int64_t carried_floats(const PreparedRun& run);

  // `between_passes` is called while references are computed.
  SampleSupply(const PreparedRun& run, planning::Engine& engine, comm::Group& group,
               std::function<void()> between_passes);

  // Loads the starting weights, or else `stored`. If the run has grown to reach samples that have no reference yet, it
  // goes by way of the starting weights to compute them.
  void load(const shard::StateReader& stored = {});

  // After the store's state was replaced in another way.
  void forget() { is_complete_ = false; }

  // The references are computed when step 1 or the validation before it first needs them, so that a replica that
  // heals past step 1 never computes those of the training samples.
  std::vector<unit::Sample> of_step(int64_t step);
  std::vector<unit::Sample> for_validation(bool before_training);

 private:
  // Places count the training samples first. A lot has those that are scored together.
  using Lot = std::vector<int64_t>;
  std::vector<Lot> lots_in_use(bool with_training) const;
  std::vector<Lot> missing_places(bool with_training);
  void compute(std::span<const Lot> lots);
  unit::Sample sample_in(int64_t place) const;
  unit::Sample with_references(int64_t place) const;

  const PreparedRun& run_;
  const data::LoadedData& data_;
  planning::Engine& engine_;
  comm::Group& group_;
  std::function<void()> between_passes_;
  bool is_complete_ = false;
};

}  // namespace shardtune::training
