#pragma once

#include <functional>
#include <string>

#include "comparison/rows.h"
#include "infer/inference.h"
#include "reward/rewards.h"

namespace shardtune::comparison {

// Has models score and answer the same rows, one model at a time.
struct Trial {
  // The model is gone from memory when this returns. `name` is for the progress bar, as in "the base model".
  Attempts run(const infer::ModelInUse& model, const std::string& name) const;

  const Rows& rows;
  const generate::CompletionText* text = nullptr;  // Null if there is no tokenizer.
  reward::Rewards* rewards = nullptr;
  // Hears how far the model is, from 0 to 1.
  std::function<void(double done, const std::string& detail)> on_progress;
};

// Whether the model's weights leave room for the rows in the memory that is free, without offload.
bool fits_in_memory(const infer::ModelInUse& model, int64_t longest_sample);

}  // namespace shardtune::comparison
