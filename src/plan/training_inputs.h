#pragma once

#include "data/load.h"
#include "data/store/sample_order.h"
#include "plan/model_files.h"
#include "plan/plan.h"

namespace shardtune::planning {

// All inputs of a run but the weights, read and checked, so that a mistake shows before a long download.
struct TrainingInputs {
  // Throws InputError.
  static TrainingInputs read(const recipe::Recipe& request, int threads);

  Training training;
  ModelSettings settings;
  std::string tokenizer_digest;  // Of its files as they were read.
  data::LoadedData data;
  data::SampleOrder order;
};

struct InputsAndWeights {
  // Gives a base model the start that it needs to learn to end its answers. `files` then no longer read as they are.
  void prepare_for_chats();

  TrainingInputs inputs;
  ModelFiles files;
};

// Fetches the weights, a second model's too, and resolves `lora.token_rows` and `train.save_dtype`, which depend on
// them.
InputsAndWeights open_weights(const recipe::Recipe& request, TrainingInputs inputs);

// Throws InputError unless `data.train` is set.
void require_training_data(const recipe::Recipe& recipe);

// The memory that the samples take.
int64_t bytes_of(const data::LoadedData& data);

}  // namespace shardtune::planning
