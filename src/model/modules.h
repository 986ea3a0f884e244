#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "model/config.h"

namespace shardtune::model {

// A layer's linear modules come in groups, each of which reads one input and lays its outputs side by side.
enum LinearGroup : uint8_t { kQueryKeyValue, kAttentionOut, kGateUp, kDown, kLinearGroups };

struct LinearModule {
  std::string path;  // As in model.layers.0.self_attn.q_proj.
  LinearGroup group;
  int64_t inputs;
  int64_t outputs;
  bool has_bias;
};

inline std::string layer_path(int64_t layer) { return "model.layers." + std::to_string(layer); }

inline std::vector<LinearModule> linear_modules(const Config& config, int64_t layer) {
  const std::string attention = layer_path(layer) + ".self_attn.";
  const std::string mlp = layer_path(layer) + ".mlp.";
  return {
      {attention + "q_proj", kQueryKeyValue, config.hidden, config.query_width(), config.attention_bias},
      {attention + "k_proj", kQueryKeyValue, config.hidden, config.key_width(), config.attention_bias},
      {attention + "v_proj", kQueryKeyValue, config.hidden, config.key_width(), config.attention_bias},
      {attention + "o_proj", kAttentionOut, config.query_width(), config.hidden, config.attention_bias},
      {mlp + "gate_proj", kGateUp, config.hidden, config.intermediate, config.mlp_bias},
      {mlp + "up_proj", kGateUp, config.hidden, config.intermediate, config.mlp_bias},
      {mlp + "down_proj", kDown, config.intermediate, config.hidden, config.mlp_bias},
  };
}

}  // namespace shardtune::model
