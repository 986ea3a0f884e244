#include "model/family.h"

#include <array>

namespace shardtune::model {
namespace {

constexpr std::array<Family, 7> kFamilies = {{
    {.model_type = "llama", .class_prefix = "Llama", .biases = Biases::kAnyIfAsked},
    {.model_type = "mistral",
     .class_prefix = "Mistral",
     .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096})",
     .windows = Windows::kAll},
    {.model_type = "qwen2",
     .class_prefix = "Qwen2",
     .defaults = R"({"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096})",
     .biases = Biases::kQueryKeyValue,
     .windows = Windows::kUpperIfAsked},
    {.model_type = "qwen3",
     .class_prefix = "Qwen3",
     .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
                     "sliding_window": 4096})",
     .biases = Biases::kAttentionIfAsked,
     .windows = Windows::kUpperIfAsked,
     .head_norms = true},
    {.model_type = "gemma2",
     .class_prefix = "Gemma2",
     .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192, "pad_token_id": 0,
                     "tie_word_embeddings": true, "sliding_window": 4096, "sliding_window_pattern": 2,
                     "attn_logit_softcapping": 50, "final_logit_softcapping": 30})",
     .biases = Biases::kAttentionIfAsked,
     .windows = Windows::kAllButEveryNth,
     .caps_scores = true,
     .gemma = true},
    {.model_type = "gemma3_text",
     .class_prefix = "Gemma3Text",
     .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072, "pad_token_id": 0,
                     "tie_word_embeddings": true, "sliding_window": 4096, "sliding_window_pattern": 6,
                     "rope_theta": 1000000})",
     .biases = Biases::kAttentionIfAsked,
     .windows = Windows::kAllButEveryNth,
     .head_norms = true,
     .rope_by_layer_type = true,
     .gemma = true},
    {.model_type = "phi3",
     .class_prefix = "Phi3",
     .defaults = R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
                     "pad_token_id": 32000})",
     .windows = Windows::kAll,
     .fused = true,
     .partial_rope = true},
}};

}  // namespace

std::span<const Family> families() { return kFamilies; }

}  // namespace shardtune::model
