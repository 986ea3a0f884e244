#pragma once

#include <optional>
#include <vector>

#include "model/adapter.h"
#include "model/config.h"
#include "model/modules.h"
#include "model/tuning_options.h"
#include "unit/unit.h"

namespace shardtune::model {

inline constexpr const char* kHeadName = "lm_head.weight";
inline constexpr const char* kScoreName = "score.weight";

inline bool is_lora(const unit::Parameter& parameter) { return parameter.name.find(".lora_") != std::string::npos; }

// The factors, and the modules that an adapter holds whole, go by their names in its file.
inline bool is_of_adapter(const unit::Parameter& parameter) { return parameter.name.starts_with(kPeftPrefix); }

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
  Slot magnitude = kAbsent;  // DoRA's.
  bool trains_weight = false;
  bool transposed = false;  // The weight is [inputs, outputs].
  uint32_t site = 0;        // Of its dropout: the model's linear modules are numbered from 1.
};

struct LinearPlan {
  std::vector<Projection> projections;
  int64_t inputs = 0;
  int64_t outputs = 0;
  int64_t first_output = 0;  // Among all of the layer's.
  int64_t ranks = 0;         // Of its adapters together.
  float lora_scale = 0;
  float dropout = 0;
  bool dora = false;
  bool is_router = false;
  int64_t experts = 0;   // If it is a part of a stack, how many it has.
  bool trained = false;  // Whether any gradient needs the group's input.
};

struct ModuleSlots {
  Slot weight = kAbsent;
  Slot bias = kAbsent;
};

// Where in its layer's unit a block's parameters are.
struct BlockPlan {
  std::shared_ptr<const Block> block;
  std::vector<LinearPlan> linears;   // By LinearId.
  std::vector<ModuleSlots> modules;  // By WeightId.
  bool trained = false;
};

struct LayerPlan {
  int unit = 0;
  std::vector<BlockPlan> blocks;
};

// A unit that holds some rows of the embedding or the head.
struct VocabularyBlock {
  int unit = 0;
  int64_t first_id = 0;
  int64_t ids = 0;
  bool trained = false;
};

// The model as units, and what each parameter in them is for. With an adapter, only what that holds is trained.
struct Architecture {
  // `block_rows` is the height of a vocabulary block; 0 makes one about as large as a layer. Of `tuning`, the head is
  // left to `model_config`. Throws InputError if `tuning` freezes an unknown module, or everything.
  Architecture(Config model_config, std::optional<Adapter> model_adapter, bool training, int64_t block_rows = 0,
               const TuningOptions& tuning = {});

  int64_t parameter_count() const;
  int64_t trained_parameter_count() const;

  // The weights that a token is multiplied by: of the experts, only those that it takes.
  double active_parameter_count() const;

  // Of all the layers.
  std::vector<const LinearPlan*> linears() const;

  // The most that any block takes of each kind. Those that mix no tokens take a tile at a time.
  Cost cost(int64_t tokens, int64_t tile_tokens = INT64_MAX) const;

  // The type in which the layers' matrices come, or for a quantised release its others. Norms are often stored wider.
  ops::DType stored_type() const;

  // The code in which a linear weight of the base is kept, if its files have it in `published`.
  std::optional<ops::Code> code_for(std::optional<ops::Code> published) const;

  // Whether the model with its adapters off is the base, now and after any step.
  bool keeps_base() const { return adapter && adapter->whole.empty() && adapter->token_rows.empty(); }

  bool has_tied_head() const { return config.tied && !head.empty(); }

  Config config;
  std::optional<Adapter> adapter;
  bool trains_base = false;       // All that is not frozen, with no adapter.
  bool trains_embedding = false;  // Or some rows of it.
  bool trains_head = false;       // Likewise, of the one over the vocabulary.
  bool is_training = false;
  float neftune = 0;
  std::vector<unit::Unit> units;
  std::vector<VocabularyBlock> embedding;
  std::vector<LayerPlan> layers;
  int final_norm_unit = 0;
  std::vector<VocabularyBlock> head;  // The embedding's own blocks if they are tied, and none under a score head.
  std::optional<int> score_unit;
  int64_t lowest_trained_layer = 0;  // The backward pass stops here.
};

}  // namespace shardtune::model
