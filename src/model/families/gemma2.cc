// Gemma 2: norms with the gains 1 + w, both before and after each branch; GELU; capped scores and logits.
#include "model/families/gemma2.h"

#include <cmath>

#include "model/families/rope_settings.h"

namespace shardtune::model::gemma2 {
namespace {

float read_cap(const Settings& settings, const char* key) {
  return settings.has(key) ? static_cast<float>(settings.positive(key)) : 0;
}

void build(const Settings& settings, Config& config) {
  llama::LayerSettings layer = read_layer(settings, config);
  layer.attention.rope = read_rope(settings, config, layer.attention.head_dim);
  layer.attention.score_cap = read_cap(settings, "attn_logit_softcapping");
  llama::add_layers(layer, read_windows(settings, layer.depth), config);
}

GgufModel describe(const Settings& settings, const Config& config) {
  GgufModel model = describe_gguf(settings, config, "gemma2", /*depth_of_27b=*/46);
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (!settings.has(key)) settings.fail(key, "is null, but llama.cpp always caps");
    model.keys[key] = read_cap(settings, key);
  }
  model.head = GgufModel::Head::kAlwaysTied;
  return model;
}

const bool kAdded = add_family({
    .model_type = "gemma2",
    .language_model_class = "Gemma2ForCausalLM",
    .classifier_class = "Gemma2ForSequenceClassification",
    .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192, "pad_token_id": 0,
                    "tie_word_embeddings": true, "sliding_window": 4096, "sliding_window_pattern": 2,
                    "attn_logit_softcapping": 50, "final_logit_softcapping": 30})",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace

llama::LayerSettings read_layer(const Settings& settings, Config& config) {
  constexpr const char* kActivation = "hidden_activation";
  llama::LayerSettings layer = llama::read_layer(settings, config, {NormModule::Kind::kRmsFromOne, kActivation});
  if (!settings.has(kActivation)) layer.mlp.gate = ops::Gate::kTanhGelu;
  const bool has_biases = settings.flag("attention_bias", false);
  layer.set_attention_biases(has_biases, has_biases);
  layer.attention.scale = 1 / std::sqrt(static_cast<float>(settings.size("query_pre_attn_scalar", 256)));
  layer.attention.residual.after = layer.norm({"post_attention_layernorm", "post_attention_norm"}, config.hidden);
  layer.mlp.residual.before = layer.norm({"pre_feedforward_layernorm", "ffn_norm"}, config.hidden);
  layer.mlp.residual.after = layer.norm({"post_feedforward_layernorm", "post_ffw_norm"}, config.hidden);

  // It was trained with the root rounded to bf16, and transformers rounds it to whatever type it computes in.
  config.embedding_scale = std::sqrt(static_cast<float>(config.hidden));
  config.scales_inside_embedding = true;
  config.logit_cap = read_cap(settings, "final_logit_softcapping");
  return layer;
}

std::vector<int64_t> read_windows(const Settings& settings, int64_t depth) {
  const auto slides = [&](int64_t layer) { return (layer + 1) % settings.size("sliding_window_pattern") != 0; };
  return llama::read_windows(settings, depth, settings.size("sliding_window"), slides);
}

void require_gelu_in_gguf(const Settings& settings) {
  if (!settings.text("hidden_activation", "gelu").starts_with("gelu"))
    settings.fail("hidden_activation", "is not gelu_pytorch_tanh, as llama.cpp needs it");
}

GgufModel describe_gguf(const Settings& settings, const Config& config, std::string architecture,
                        int64_t depth_of_27b) {
  require_gelu_in_gguf(settings);
  GgufModel model = llama::describe_sizes_in_gguf(settings, config, std::move(architecture));
  const int64_t scalar = config.depth == depth_of_27b ? config.hidden / settings.size("num_attention_heads")
                                                      : std::get<int64_t>(model.keys.at("attention.key_length"));
  if (settings.size("query_pre_attn_scalar", 256) != scalar)
    settings.fail("query_pre_attn_scalar", fmt::format("is not {}, which llama.cpp assumes for these sizes", scalar));
  describe_rope_in_gguf(settings, config, {}, model);
  llama::describe_windows_in_gguf(settings, read_windows(settings, config.depth), model);
  llama::add_one_to_norms_in_gguf(config, model);
  return model;
}

}  // namespace shardtune::model::gemma2
