#pragma once

#include <map>
#include <string>

#include "export/peft_config.h"
#include "export/stored_tensor.h"

namespace shardtune::exporting {

// What an adapter holds for one tensor of its base.
struct Changes {
  std::string module;  // Its path as PEFT knows it, which the base's files may spell otherwise.

  StoredTensor frozen;  // The base's own tensor, saved because it was resized or trained in place.
  StoredTensor whole;   // A trained copy, from `modules_to_save`.
  StoredTensor a;
  StoredTensor b;
  bool is_embedding = false;
  StoredTensor magnitude;
  StoredTensor bias_of_b;
  StoredTensor token_rows;
};

using ChangesByTensor = std::map<std::string, Changes>;

// Finds the base's tensor for each of the adapter's, by their names. Throws InputError for one that has none, and if
// the config calls for tensors that the adapter lacks.
ChangesByTensor match_tensors(const Source& adapter, const PeftConfig& config, const Source& base,
                              const std::string& model_type);

}  // namespace shardtune::exporting
