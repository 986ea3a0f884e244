#pragma once

#include <array>
#include <optional>
#include <vector>

#include "model/adapter.h"
#include "model/config.h"
#include "model/modules.h"
#include "unit/unit.h"

namespace shardtune::model {

inline constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
inline constexpr const char* kHeadName = "lm_head.weight";

inline bool is_lora(const unit::Parameter& parameter) { return parameter.name.find(".lora_") != std::string::npos; }

// An index into a unit's parameters.
using Slot = int;
inline constexpr Slot kAbsent = -1;

// One linear module of a group.
struct Projection {
  int64_t first_output = 0;  // Its columns in the group's output,
  int64_t outputs = 0;
  int64_t first_rank = 0;  // and in the group's low-rank input A x.
  Slot weight = kAbsent;
  Slot bias = kAbsent;
  Slot lora_a = kAbsent;
  Slot lora_b = kAbsent;
};

struct LinearPlan {
  std::vector<Projection> projections;
  int64_t ranks = 0;  // Of its adapters together.
  float lora_scale = 0;
  bool trained = false;  // Whether any gradient needs the group's input.
};

struct LayerPlan {
  int unit = 0;
  Slot attention_norm = kAbsent;
  Slot mlp_norm = kAbsent;
  std::array<LinearPlan, kLinearGroups> linears;
};

// A unit that holds some rows of the embedding or the head.
struct VocabularyBlock {
  int unit = 0;
  int64_t first_id = 0;
  int64_t ids = 0;
};

// The model as units, and what each parameter in them is for. With an adapter, only the adapter is trained.
struct Architecture {
  // `block_rows` is the height of a vocabulary block; 0 makes one about as large as a layer.
  Architecture(Config model_config, std::optional<Adapter> model_adapter, bool training, int64_t block_rows = 0);

  int64_t parameter_count() const;
  int64_t trained_parameter_count() const;

  Config config;
  std::optional<Adapter> adapter;
  bool trains_base = false;
  std::vector<unit::Unit> units;
  std::vector<VocabularyBlock> embedding;
  std::vector<LayerPlan> layers;
  int final_norm_unit = 0;
  std::vector<VocabularyBlock> head;  // The embedding's own blocks if they are tied.
  int64_t lowest_trained_layer = 0;   // The backward pass stops here.
};

}  // namespace shardtune::model
