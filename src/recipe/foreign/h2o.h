#pragma once

#include "recipe/foreign/translation.h"

// H2O LLM Studio's cfg.yaml.
namespace shardtune::recipe::foreign {

enum class H2oProblem { kLanguage, kPreference, kClassification, kRegression };

inline bool has_head(H2oProblem problem) {
  return problem == H2oProblem::kClassification || problem == H2oProblem::kRegression;
}

// Returns the number of GPUs that it lists.
int translate_h2o(Translation& keys);

// Its `dataset`, `tokenizer` and `augmentation`. Returns whether any rows are kept for validation.
bool translate_h2o_data(Translation& keys, H2oProblem problem);

}  // namespace shardtune::recipe::foreign
