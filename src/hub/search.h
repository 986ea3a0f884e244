#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "hub/settings.h"

// What can be learnt of models on the Hub before one is chosen. Nothing here touches the cache.
namespace shardtune::hub {

struct FoundModel {
  std::string id;
  std::string licence;                // As its card names it, or empty.
  std::optional<int64_t> parameters;  // In its safetensors files.
  bool is_gated = false;
  bool has_safetensors = false;
  bool has_tokenizer = false;  // In a form that text::Tokenizer reads.
};

// The models with these words in their ids, the most downloaded first.
// Both throw NotCached in offline mode, Denied, and Unreachable.
std::vector<FoundModel> search_models(const Settings& settings, const std::string& words, int most);

// The text of config.json on the main branch.
std::string read_model_config(const Settings& settings, const std::string& id);

}  // namespace shardtune::hub
