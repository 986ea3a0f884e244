#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "export/companion_files.h"
#include "export/tensor_plan.h"
#include "export/written_types.h"

// Merging adapters and writing models, to a folder, a GGUF file or the Hub: a plan for each tensor, run tile by tile.
namespace shardtune::exporting {

// The model that a fully trained one started from.
struct Origin {
  std::string name;
  bool on_hub = false;
  fs::path folder;  // May be empty.
};

struct ModelInputs {
  Source base;
  std::optional<Source> adapter;
  std::optional<Origin> origin;
  std::vector<std::pair<std::string, std::string>> facts;  // For the model card.
  std::string default_system;                              // To put into the chat template, unless it is empty.
  std::optional<SavedTypes> saved_types;  // For a run of all weights, whose checkpoint has them in fp32.
  std::string evaluation;                 // A section of the model card, or nothing.
};

// A Hugging Face model that is ready to be written: all that can be checked without reading its weights has been.
struct ModelPlan {
  // Without a `type`, each tensor keeps the base's, or gets the one that its run saves. Throws InputError.
  static ModelPlan of(const ModelInputs& inputs, std::optional<ops::DType> type);

  // The adapter as it is, for PEFT.
  static ModelPlan of_adapter(const Source& adapter, ops::DType type);

  bool is_adapter = false;
  std::vector<TensorPlan> tensors;     // Layer by layer.
  SmallFiles files;                    // config.json, the companions and README.md.
  ops::DType type = ops::DType::kF32;  // Of most of the weights.
  std::string identity;                // Changes whenever the tensors' values may have.
  std::string name;                    // Of the model that it started from, without a path.
  std::string activity;                // "Merging" or "Exporting".
  fs::path config_folder;
  fs::path tokenizer_folder;
};

// Makes a config.json name the type that the weights are stored in.
void name_type_in_config(Json& config, ops::DType type);

}  // namespace shardtune::exporting
