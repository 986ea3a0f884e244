#pragma once

#include <map>
#include <vector>

#include "generate/generator.h"
#include "plan/training_inputs.h"
#include "step/partition.h"

namespace shardtune::planning {

// What partitioning a run's steps in one way asks of a rank.
struct Demand {
  // The most at any time.
  int64_t micro_batch_tokens = 0;
  int64_t pass_tokens = 0;
  int64_t trained_tokens = 0;
  bool is_one_pass = true;  // Whether every step is sure to be.
  int64_t sizes = 1;        // How many the run's micro-batches come in.
  generate::Room answers;   // For sampling and for the metrics that generate, beside all that a step takes.

  // In an average step, on its busiest rank.
  double tokens = 0;
  double micro_batches = 0;
  double passes = 0;
  double idle_turns = 0;  // The share of all the ranks' micro-batches that are empty.
};

// The lengths of the samples in a run's steps and what they have in common, from which its memory follows.
class Workload {
 public:
  struct Step {
    step::Forest forest;
    std::vector<int64_t> trained;  // Each sample's tokens.
  };

  // A replica gets room for whatever part of a step it may be given.
  Workload(const TrainingInputs& inputs, int ranks);

  // For want of data: every sample is as long as it may be.
  Workload(const Training& training, int ranks);

  std::span<const Step> steps() const { return steps_; }  // Of a long run, the first ones.
  int64_t longest_sample() const { return longest_sample_; }
  int64_t longest_text() const { return sequences_ == 1 ? longest_sample_ : longest_of_pairs_; }

  // Whether a step or the validation has prefixes that are worth computing once; and the workload if none is.
  bool shares() const { return shares_; }
  Workload without_sharing() const;

  // As it would be with that data.max_length.
  Workload cut_at(int64_t length) const;

  const Demand& demand(const step::Batching& batching) const;

  // The completions that a rank samples at once for a step, or 0; their room; and the workload with another number.
  int64_t sampling_batch() const { return sampling_.at_once; }
  generate::Room answers() const;
  Workload sampling_at_once(int64_t texts) const;

 private:
  struct Sampling {
    int64_t longest_prompt = 0;
    int64_t generations = 0;
    int64_t max_tokens = 0;
    int64_t at_once = 0;
  };

  void plan_sampling(const Training& training, int64_t longest_prompt);
  static Step step_of(std::span<const int64_t> indices, const TrainingInputs& inputs);
  Step sampled_step_of(std::span<const int64_t> indices, const TrainingInputs& inputs) const;
  Demand partition_all(const step::Batching& batching) const;

  int ranks_;
  int64_t sequences_ = 1;  // Of a sample.
  int64_t longest_sample_;
  int64_t longest_of_pairs_ = 0;  // The longest side.
  bool shares_ = false;
  generate::Room validation_;
  Sampling sampling_;
  std::vector<Step> steps_;
  bool has_every_step_ = true;  // As it will be. Otherwise there must be room for any.
  mutable std::map<std::pair<int64_t, int64_t>, Demand> demands_;
};

}  // namespace shardtune::planning
