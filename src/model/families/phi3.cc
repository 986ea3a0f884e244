// Phi-3, 3.5 and 4: Llama with fused projections, and RoPE on part of a head.
#include "model/families/llama.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::phi3 {
namespace {

void build(const Settings& settings, Config& config) {
  llama::LayerSettings layer = llama::read_layer(settings, config);
  AttentionSettings& attention = layer.attention;
  const int64_t heads_width = attention.query_width() + 2 * attention.key_width();
  attention.query_key_value = {Module::linear({"self_attn.qkv_proj", "attn_qkv"}, config.hidden, heads_width)};
  layer.mlp.gate_up = {Module::linear({"mlp.gate_up_proj", "ffn_up"}, config.hidden, 2 * layer.mlp.down.inputs())};
  attention.rope = read_rope(settings, config, attention.head_dim, {.partial = true, .old_names_of_longrope = true});
  // transformers' Phi-3 does not read `layer_types`.
  llama::add_layers(layer, std::vector(layer.depth, llama::read_window(settings)), config);
}

GgufModel describe(const Settings& settings, const Config& config) {
  GgufModel model = llama::describe_gguf(settings, config, "phi3");
  if (std::get<int64_t>(model.keys.at("attention.key_length")) * settings.size("num_attention_heads") != config.hidden)
    settings.fail("head_dim", "is not `hidden_size` over the number of heads, which llama.cpp assumes");
  describe_rope_in_gguf(settings, config, {.longrope = true}, model);
  llama::limit_context_in_gguf(settings, config, model);
  return model;
}

const bool kAdded = add_family({
    .model_type = "phi3",
    .language_model_class = "Phi3ForCausalLM",
    .classifier_class = "Phi3ForSequenceClassification",
    .defaults = R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
                    "pad_token_id": 32000})",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::phi3
