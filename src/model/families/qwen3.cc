// Qwen 3 and Qwen3-VL without experts: Llama with a norm on each head's query and key.
#include "model/families/qwen3.h"

#include "model/families/rope_settings.h"

namespace shardtune::model::qwen3 {
namespace {

void build(const Settings& settings, Config& config) {
  const llama::LayerSettings layer = read_layer(settings, config);
  llama::add_layers(layer, llama::read_upper_windows(settings, layer.depth), config);
}

// For text, the three parts of its RoPE all have the same position.
void build_inside_wrapper(const Settings& settings, Config& config) {
  const llama::LayerSettings layer = read_layer(settings, config);
  llama::add_layers(layer, std::vector<int64_t>(layer.depth), config);
}

GgufModel describe(const Settings& settings, const Config& config) {
  llama::refuse_windows_in_gguf(settings);
  GgufModel model = llama::describe_gguf(settings, config, "qwen3");
  describe_rope_in_gguf(settings, config, {.yarn = true}, model);
  return model;
}

const bool kAdded = add_family({
    .model_type = "qwen3",
    .language_model_class = "Qwen3ForCausalLM",
    .classifier_class = "Qwen3ForSequenceClassification",
    .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
                    "sliding_window": 4096})",
    .build = build,
    .describe_gguf = describe,
});

const bool kAddedText = add_family({
    .model_type = "qwen3_vl_text",
    .defaults =
        R"({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 128000, "rope_theta": 500000})",
    .build = build_inside_wrapper,
    .describe_gguf = describe,
});

const bool kAddedWrapper = add_family(wrapper_family({
    .model_type = "qwen3_vl",
    .language_model_class = "Qwen3VLForConditionalGeneration",
    .text_types = {"qwen3_vl_text"},
}));

}  // namespace

llama::LayerSettings read_layer(const Settings& settings, Config& config, NormModule::Kind norms) {
  llama::LayerSettings layer = llama::read_layer(settings, config, {norms});
  const bool has_biases = settings.flag("attention_bias", false);
  layer.set_attention_biases(has_biases, has_biases);
  AttentionSettings& attention = layer.attention;
  attention.query_norm = layer.norm({"self_attn.q_norm", "attn_q_norm"}, attention.head_dim);
  attention.key_norm = layer.norm({"self_attn.k_norm", "attn_k_norm"}, attention.head_dim);
  attention.rope = read_rope(settings, config, attention.head_dim, {.partial = norms == NormModule::Kind::kRmsFromOne});
  return layer;
}

}  // namespace shardtune::model::qwen3
