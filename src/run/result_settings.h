#pragma once

#include <map>
#include <vector>

#include "base/json_fwd.h"
#include "plan/model_files.h"

// All of a result but its weights' values, for the end of a run and for the export of a checkpoint.
namespace shardtune::run {

struct TrainedFrom {
  const recipe::Recipe& recipe;
  const hub::ModelSource& source;
  const data::ChatFormat& format;
  std::string base_digest;  // May be empty.
};

// The base's, with the stop tokens of the training format.
Json generation_config(const TrainedFrom& start);

// Writes the config, tokenizer, chat template and stop tokens into the existing `folder`.
void write_result_settings(const TrainedFrom& start, const model::Architecture& model, ops::DType type,
                           const fs::path& folder);

// Those files as they are when a run begins, so that nothing done to the base after that reaches its result.
class KeptSettings {
 public:
  KeptSettings() = default;
  // Uses `scratch` as a folder, and removes it.
  KeptSettings(const TrainedFrom& start, const model::Architecture& model, ops::DType type, const fs::path& scratch);

  void write(const fs::path& folder) const;

 private:
  std::map<fs::path, File> files_;  // They have no names on disk.
};

// Brings a trained tensor's values from the units of training into a result's. Only a regression's head differs.
void to_result_units(const std::string& tensor, const objective::ObjectiveOptions& objective, std::span<float> values);

}  // namespace shardtune::run
