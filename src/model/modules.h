#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/config.h"

// A model's modules, by their paths in transformers.
namespace shardtune::model {

inline constexpr const char* kEmbeddingModule = "model.embed_tokens";
inline constexpr const char* kFinalNormModule = "model.norm";
inline constexpr const char* kHeadModule = "lm_head";
inline constexpr const char* kScoreModule = "score";

// A layer's linear modules come in groups, each of which reads one input and lays its outputs side by side.
enum LinearGroup : uint8_t { kQueryKeyValue, kAttentionOut, kGateUp, kDown, kLinearGroups };

struct LinearModule {
  std::string path;  // As in model.layers.0.self_attn.q_proj.
  LinearGroup group;
  int64_t inputs;
  int64_t outputs;
  bool has_bias;
};

// What a norm is applied to. A layer always has the first two.
enum NormPlace : uint8_t { kAttentionInput, kMlpInput, kQueries, kKeys, kAttentionOutput, kMlpOutput, kNormPlaces };

struct NormModule {
  std::string path;
  NormPlace place;
  int64_t width;
};

std::string layer_path(int64_t layer);
std::vector<LinearModule> linear_modules(const Config& config, int64_t layer);
std::vector<NormModule> norm_modules(const Config& config, int64_t layer);

// Of every module that has weights, with the head even if it is tied.
std::vector<std::string> module_paths(const Config& config);

// PEFT's rule for `modules_to_save`: the module's path, or that of one around it, ends with the name.
bool ends_as(const std::string& path, const std::string& name);

// The name of the module's weight has the pattern in it, or matches it as a glob if it has a *. A number counts whole,
// so that layers.1 is not layers.10.
bool matches_pattern(const std::string& path, const std::string& pattern);

// The modules that any of `names` chooses by `rule`. Throws InputError, naming `key`, if one chooses none.
std::vector<std::string> choose_modules(const Config& config, const std::vector<std::string>& names,
                                        bool (*rule)(const std::string&, const std::string&), std::string_view key);

}  // namespace shardtune::model
