// Gemma 3: Gemma 2 with norms on the heads in place of the score cap, and a RoPE for each type of layer.
#include "model/families/gemma2.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::gemma3 {
namespace {

void build(const Settings& settings, Config& config) {
  llama::LayerSettings layer = gemma2::read_layer(settings, config);
  AttentionSettings& attention = layer.attention;
  attention.query_norm = layer.norm({"self_attn.q_norm", "attn_q_norm"}, attention.head_dim);
  attention.key_norm = layer.norm({"self_attn.k_norm", "attn_k_norm"}, attention.head_dim);
  const RopeByLayerType ropes =
      read_rope_by_layer_type(settings, config, attention.head_dim, settings.positive("rope_local_base_freq", 10000));
  for (const int64_t window : gemma2::read_windows(settings, layer.depth)) {
    attention.window = window;
    attention.rope = window > 0 ? ropes.sliding : ropes.full;
    llama::add_layer(layer, config);
  }
}

GgufModel describe(const Settings& settings, const Config& config) {
  GgufModel model = gemma2::describe_gguf(settings, config, "gemma3", /*depth_of_27b=*/62);
  model.keys["rope.freq_base_swa"] = sliding_theta_in_gguf(settings, settings.positive("rope_local_base_freq", 10000));
  if (config.logit_cap > 0) model.keys["final_logit_softcapping"] = config.logit_cap;
  return model;
}

const bool kAdded = add_family({
    .model_type = "gemma3_text",
    .language_model_class = "Gemma3ForCausalLM",
    .classifier_class = "Gemma3TextForSequenceClassification",
    .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072, "pad_token_id": 0,
                    "tie_word_embeddings": true, "sliding_window": 4096, "sliding_window_pattern": 6,
                    "rope_theta": 1000000, "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
                    "num_hidden_layers": 26, "num_attention_heads": 8})",
    .build = build,
    .describe_gguf = describe,
});

// Unlike the text model alone, transformers' wrapper never caps the logits.
void leave_logits_uncapped(const Settings& /*settings*/, Config& config) { config.logit_cap = 0; }

const bool kAddedWrapper = add_family(wrapper_family({
    .model_type = "gemma3",
    .language_model_class = "Gemma3ForConditionalGeneration",
    .classifier_class = "Gemma3ForSequenceClassification",
    .defaults = R"({"tie_word_embeddings": true})",
    .build = leave_logits_uncapped,
    .text_types = {"gemma3_text"},
}));

}  // namespace
}  // namespace shardtune::model::gemma3
