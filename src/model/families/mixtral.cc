// Mixtral: Mistral with experts in every layer.
#include "model/families/experts.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::mixtral {
namespace {

MixtureSettings read_experts(const Settings& settings, const GatedMlpSettings& dense) {
  return experts::read_mixture(settings, dense,
                               {.gate_up = {"w1", "w3"}, .down = "w2", .inner_key = "intermediate_size"});
}

void build(const Settings& settings, Config& config) {
  llama::LayerSettings layer = llama::read_layer(settings, config);
  layer.attention.rope = read_rope(settings, config, layer.attention.head_dim);
  layer.attention.window = llama::read_window(settings);
  if (settings.number("router_jitter_noise", 0) > 0)
    settings.fail("router_jitter_noise", "asks for noise on the experts' input; set it to 0");
  const MixtureSettings mixture = read_experts(settings, layer.mlp);
  config.renamings = {{".mlp.", ".block_sparse_moe."}};
  const auto attention = std::make_shared<Attention>(layer.attention);
  for (int64_t i = 0; i < layer.depth; ++i) experts::add_layer(attention, &mixture, layer.mlp, config);
}

GgufModel describe(const Settings& settings, const Config& config) {
  GgufModel model = llama::describe_gguf(settings, config, "llama");
  describe_rope_in_gguf(settings, config, {.yarn = true}, model);
  llama::describe_layout_in_gguf(model);
  llama::limit_context_in_gguf(settings, config, model);
  experts::describe_in_gguf(read_experts(settings, experts::outline_of_mlp(config)), model);
  return model;
}

const bool kAdded = add_family({
    .model_type = "mixtral",
    .language_model_class = "MixtralForCausalLM",
    .classifier_class = "MixtralForSequenceClassification",
    .defaults =
        R"({"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1000000,
                    "num_experts": 8, "num_experts_per_tok": 2})",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::mixtral
