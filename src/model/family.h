#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace shardtune::model {

// Which linear modules have biases.
enum class Biases : uint8_t {
  kNone,
  kQueryKeyValue,
  kAttentionIfAsked,  // By `attention_bias`,
  kAnyIfAsked,        // and by `mlp_bias`.
};

// Which layers attend within `sliding_window`, unless `layer_types` says.
enum class Windows : uint8_t {
  kNone,
  kAll,
  kUpperIfAsked,  // With `use_sliding_window`, from `max_window_layers` up.
  kAllButEveryNth,
};

// What sets one of transformers' model types apart from Llama.
struct Family {
  std::string_view model_type = "llama";
  std::string_view class_prefix = "Llama";  // Of its ...ForSequenceClassification.
  std::string_view defaults = "{}";         // For the keys that config.json lacks.
  Biases biases = Biases::kNone;
  Windows windows = Windows::kNone;
  bool head_norms = false;  // Over each head's query and key, before RoPE.
  bool fused = false;       // qkv_proj and gate_up_proj.
  bool partial_rope = false;
  bool rope_by_layer_type = false;
  bool caps_scores = false;
  // Gains are 1 + w, each block's output has a norm too, the embedding is scaled up and the logits may be capped.
  bool gemma = false;
};

std::span<const Family> families();

}  // namespace shardtune::model
