// Qwen 2, 2.5 and 2.5-VL: Llama with biases on the queries, keys and values.
#include "model/families/llama.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::qwen2 {
namespace {

void build(const Settings& settings, Config& config) {
  llama::LayerSettings layer = llama::read_layer(settings, config);
  layer.set_attention_biases(/*on_query_key_value=*/true, /*on_out=*/false);
  layer.attention.rope = read_rope(settings, config, layer.attention.head_dim, {.multimodal = config.is_wrapped()});
  llama::add_layers(layer, llama::read_upper_windows(settings, layer.depth), config);
}

GgufModel describe(const Settings& settings, const Config& config) {
  llama::refuse_windows_in_gguf(settings);
  GgufModel model = llama::describe_gguf(settings, config, "qwen2");
  describe_rope_in_gguf(settings, config, {.yarn = true}, model);
  model.biases = {"attn_q", "attn_k", "attn_v"};
  model.counts_as_70b = config.depth == 80;
  return model;
}

const bool kAdded = add_family({
    .model_type = "qwen2",
    .language_model_class = "Qwen2ForCausalLM",
    .classifier_class = "Qwen2ForSequenceClassification",
    .defaults = R"({"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096})",
    .build = build,
    .describe_gguf = describe,
});

const bool kAddedText = add_family({
    .model_type = "qwen2_5_vl_text",
    .defaults =
        R"({"num_key_value_heads": 8, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "sliding_window": 4096,
                    "max_window_layers": 80, "rope_theta": 1000000})",
    .build = build,
    .describe_gguf = describe,
});

// transformers 4 wrote the key in the text model's settings alone.
void tie_as_text_model(const Settings& settings, Config& config) {
  config.tied |= settings.section("text_config").flag("tie_word_embeddings", false);
}

const bool kAddedWrapper = add_family(wrapper_family({
    .model_type = "qwen2_5_vl",
    .language_model_class = "Qwen2_5_VLForConditionalGeneration",
    .build = tie_as_text_model,
    .text_types = {"qwen2_5_vl_text"},
}));

}  // namespace
}  // namespace shardtune::model::qwen2
