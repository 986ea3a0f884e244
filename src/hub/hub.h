#pragma once

#include <string>

#include "base/file.h"

namespace shardtune::hub {

// A model named by the user: a local folder, or a Hub id served from the standard Hugging Face cache.
// Several processes may fetch the same model at once.
class ModelSource {
 public:
  // Finds the folder, or asks the Hub (or, offline, the cache) for the commit of `revision`. Downloads no file.
  explicit ModelSource(std::string name, const std::string& revision = "main");

  // Each makes sure that those files are in `folder()`, and does nothing for a local folder.
  void fetch_settings() const;  // Configs, tokenizer and chat template: all but the weights.
  void fetch_weights() const;

  const std::string& name() const;
  const fs::path& folder() const;
  const std::string& commit() const;  // Empty for a local folder.
};

}  // namespace shardtune::hub
