#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "model/settings_file.h"
#include "text/tokenizer/pattern.h"

namespace shardtune::exporting {

// What adapter_config.json says of each module, by PEFT's rules. Modules are named by their paths in the model.
class PeftConfig {
 public:
  // Throws InputError for an adapter that cannot be merged faithfully.
  explicit PeftConfig(const fs::path& folder);

  int64_t rank(const std::string& module) const;
  float scale(const std::string& module) const;

  // Whether the module should have LoRA factors. Empty if the file leaves that to the architecture's defaults.
  std::optional<bool> targets(const std::string& module) const;

  // Whether `target_parameters` names the tensor; and the paths that it would name in a module that had them.
  bool targets_parameter(const std::string& path) const { return parameters_.contains(path); }
  std::vector<std::string> parameters_of(const std::string& module) const;

  // Whether the module is, or is inside, one of `modules_to_save`.
  bool saves_whole(const std::string& module) const;

  // The rows that `trainable_token_indices` lists for the module, or for the embedding if it is a plain list.
  std::optional<std::vector<int64_t>> token_rows(const std::string& module) const;

  const std::vector<std::string>& modules_to_save() const { return saved_; }
  bool flag(const std::string& key) const { return settings_.flag(key, false); }
  const model::Settings& settings() const { return settings_; }

 private:
  using Pattern = text::tokenizer::Pattern;
  using KeyPatterns = std::vector<std::pair<Pattern, std::string>>;

  // A list of paths and their ends, or one expression for the whole path.
  struct Selection {
    bool contains(const std::string& module) const;

    std::set<std::string> names;
    Pattern expression;
  };

  Pattern whole_match(const std::string& expression, const std::string& key) const;
  KeyPatterns read_patterns(const std::string& key) const;
  std::vector<std::string> read_names(const std::string& key) const;
  Selection read_selection(const std::string& key) const;

  std::string file_;
  model::Settings settings_;
  KeyPatterns ranks_;
  KeyPatterns alphas_;
  Selection targeted_;
  Selection excluded_;
  Selection parameters_;
  std::vector<std::string> saved_;
};

}  // namespace shardtune::exporting
