// GLM-4.5 and later: DeepSeek-V3's mixture, after attention with RoPE on half of a head.
#include "model/families/experts.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::glm4_moe {
namespace {

MixtureSettings read_experts(const Settings& settings, const GatedMlpSettings& dense) {
  MixtureSettings mixture = experts::read_mixture(settings, dense, {.count_key = "n_routed_experts"});
  experts::read_biased_sigmoid_router(settings, mixture);
  mixture.shared = llama::make_mlp("mlp.shared_experts", "_shexp", dense.down.outputs(),
                                   mixture.down.inputs() * settings.size("n_shared_experts", 1), dense.gate);
  return mixture;
}

void build(const Settings& settings, Config& config) {
  llama::LayerSettings layer = llama::read_layer(settings, config);
  layer.set_attention_biases(settings.flag("attention_bias", false), /*on_out=*/false);
  if (settings.flag("use_qk_norm", false)) {
    layer.attention.query_norm = layer.norm({"self_attn.q_norm", "attn_q_norm"}, layer.attention.head_dim);
    layer.attention.key_norm = layer.norm({"self_attn.k_norm", "attn_k_norm"}, layer.attention.head_dim);
  }
  layer.attention.rope = read_rope(settings, config, layer.attention.head_dim, {.partial = true});
  layer.mlp.residual.before = layer.norm({"post_attention_layernorm", "post_attention_norm"}, config.hidden);
  const MixtureSettings mixture = read_experts(settings, layer.mlp);
  const auto attention = std::make_shared<Attention>(layer.attention);
  const int64_t dense_layers = settings.count("first_k_dense_replace", 1);
  for (int64_t i = 0; i < layer.depth; ++i)
    experts::add_layer(attention, i < dense_layers ? nullptr : &mixture, layer.mlp, config);
  config.other_parts = {fmt::format("model.layers.{}.", layer.depth)};  // It predicts a second token.
}

GgufModel describe(const Settings& settings, const Config& config) {
  GgufModel model = llama::describe_gguf(settings, config, "glm4moe");
  describe_rope_in_gguf(settings, config, {.yarn = true}, model);
  const MixtureSettings mixture = read_experts(settings, experts::outline_of_mlp(config));
  experts::describe_in_gguf(mixture, model);
  experts::describe_router_in_gguf(mixture, model);
  model.keys["leading_dense_block_count"] = settings.count("first_k_dense_replace", 1);
  model.biases = {"attn_q", "attn_k", "attn_v"};
  return model;
}

const bool kAdded = add_family({
    .model_type = "glm4_moe",
    .language_model_class = "Glm4MoeForCausalLM",
    .defaults =
        R"({"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
                    "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1})",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::glm4_moe
