// Granite: Llama with four multipliers, and in one type with experts.
#include "model/families/experts.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::granite {
namespace {

float read_factor(const Settings& settings, const char* key) { return static_cast<float>(settings.positive(key, 1)); }

llama::LayerSettings read_layer(const Settings& settings, Config& config) {
  llama::LayerSettings layer = llama::read_layer(settings, config);
  const bool has_biases = settings.flag("attention_bias", false);
  layer.set_attention_biases(has_biases, has_biases);
  layer.set_mlp_biases(settings.flag("mlp_bias", false));
  layer.attention.rope = read_rope(settings, config, layer.attention.head_dim);
  layer.attention.scale = read_factor(settings, "attention_multiplier");
  layer.attention.residual.scale = layer.mlp.residual.scale = read_factor(settings, "residual_multiplier");
  config.embedding_scale = read_factor(settings, "embedding_multiplier");
  config.logit_scale = 1 / read_factor(settings, "logits_scaling");
  return layer;
}

void build(const Settings& settings, Config& config) {
  const llama::LayerSettings layer = read_layer(settings, config);
  for (int64_t i = 0; i < layer.depth; ++i) llama::add_layer(layer, config);
}

MixtureSettings read_experts(const Settings& settings, const GatedMlpSettings& dense) {
  return experts::read_mixture(settings, dense,
                               {.path = "block_sparse_moe",
                                .router = "router",
                                .count_key = "num_local_experts",
                                .inner_key = "intermediate_size"});
}

void build_with_experts(const Settings& settings, Config& config) {
  const llama::LayerSettings layer = read_layer(settings, config);
  MixtureSettings mixture = read_experts(settings, layer.mlp);
  mixture.rule.scale = layer.mlp.residual.scale;
  config.renamings = {{".experts.gate_up_proj", ".input_linear.weight"},
                      {".experts.down_proj", ".output_linear.weight"},
                      {".router.weight", ".router.layer.weight"}};
  const auto attention = std::make_shared<Attention>(layer.attention);
  for (int64_t i = 0; i < layer.depth; ++i) experts::add_layer(attention, &mixture, layer.mlp, config);
}

GgufModel describe(const Settings& settings, const Config& config) {
  GgufModel model = llama::describe_gguf(settings, config, config.has_experts() ? "granitemoe" : "granite");
  describe_rope_in_gguf(settings, config, {}, model);
  llama::describe_layout_in_gguf(model);
  if (config.has_experts()) experts::describe_in_gguf(read_experts(settings, experts::outline_of_mlp(config)), model);
  model.keys["attention.scale"] = read_factor(settings, "attention_multiplier");
  model.keys["residual_scale"] = read_factor(settings, "residual_multiplier");
  model.keys["embedding_scale"] = read_factor(settings, "embedding_multiplier");
  model.keys["logit_scale"] = read_factor(settings, "logits_scaling");
  return model;
}

const bool kAdded = add_family({
    .model_type = "granite",
    .language_model_class = "GraniteForCausalLM",
    .build = build,
    .describe_gguf = describe,
});

const bool kAddedWithExperts = add_family({
    .model_type = "granitemoe",
    .language_model_class = "GraniteMoeForCausalLM",
    .defaults = R"({"num_local_experts": 8, "num_experts_per_tok": 2})",
    .build = build_with_experts,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::granite
