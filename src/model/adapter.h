#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/file.h"
#include "model/config.h"
#include "model/lora_options.h"

namespace shardtune::model {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

// A tensor's name in that file is this, its module's path, and .weight, .bias or one of these.
inline constexpr const char* kPeftPrefix = "base_model.model.";
inline constexpr const char* kFactorA = ".lora_A.weight";
inline constexpr const char* kFactorB = ".lora_B.weight";
inline constexpr const char* kMagnitude = ".lora_magnitude_vector";
inline constexpr const char* kTokenRows = ".token_adapter.trainable_tokens_delta";  // Despite its name, the whole rows.

inline constexpr const char* kGateUpStack = "gate_up_proj";
inline constexpr const char* kDownStack = "down_proj";

// Says which base an adapter of ours was trained on. PEFT's own file has only a name for that.
inline constexpr const char* kBaseDigestFile = "shardtune_base.json";

// The model that an adapter was made for.
struct AdapterBase {
  static AdapterBase read(const fs::path& adapter_folder);

  std::string name;      // A Hub id or a folder.
  std::string revision;  // May be empty.
};

// A LoRA adapter's settings, in PEFT's terms. An adapted module computes W x + scale B A x.
struct Adapter {
  // Throws InputError for a name that matches no module.
  static Adapter from_options(const LoraOptions& options, const Config& config);

  // Gives `config` the adapter's vocabulary and score head, if it has its own. Throws InputError for a folder that is
  // not for this model, or of a kind that cannot be trained.
  static Adapter read(const fs::path& folder, Config& config);

  // `config` is the one of the Architecture that has this adapter.
  void write_config(const fs::path& folder, const AdapterBase& base, const Config& config) const;

  int64_t rank_of(const std::string& module) const;
  float scale_of(const std::string& module) const;

  // The path under which PEFT saves a module's factors. It wraps the experts once for each of their adapted stacks.
  std::string owner_of_factors(const std::string& module) const;

  // The shortest list that names exactly `modules`, as lora.targets takes it.
  std::vector<std::string> targets(const Config& config) const;

  int64_t rank = 0;
  double alpha = 0;
  bool rank_stabilised = false;
  // PEFT gives the experts' joint gate and up projection twice the rank and alpha, if the two were named apart.
  bool doubles_gate_up = false;
  double dropout = 0;
  bool dora = false;
  bool quantised_base = false;
  std::set<std::string> modules;  // By path.
  // The modules that it holds a whole copy of, and whether each is trained: a resized embedding need not be.
  std::map<std::string, bool> whole;
  // For the embedding and the head, the tokens whose rows it replaces. A tied head has those of the embedding.
  std::map<std::string, std::vector<int64_t>> token_rows;
  bool keeps_tie = true;  // Whether a tied embedding and head stay one tensor.
};

}  // namespace shardtune::model
