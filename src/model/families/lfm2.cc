// LFM2: a gated short convolution in most layers, attention in the rest, and in one type experts.
#include "base/quantity.h"
#include "model/blocks/short_convolution.h"
#include "model/families/experts.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::lfm2 {
namespace {

int64_t read_dense_width(const Settings& settings) {
  int64_t inner = settings.size(settings.either("block_ff_dim", "intermediate_size"));
  if (!settings.flag("block_auto_adjust_ff_dim", true)) return inner;
  inner = 2 * inner / 3;
  if (!settings.has("block_ffn_dim_multiplier")) return std::max<int64_t>(inner, 1);
  inner = static_cast<int64_t>(settings.positive("block_ffn_dim_multiplier") * static_cast<double>(inner));
  return round_up(std::max<int64_t>(inner, 1), settings.size("block_multiple_of", 256));
}

MixtureSettings read_experts(const Settings& settings, const GatedMlpSettings& dense) {
  MixtureSettings mixture =
      experts::read_mixture(settings, dense, {.path = "feed_forward", .gate_up = {"w1", "w3"}, .down = "w2"});
  mixture.rule = {.score = ops::RoutingRule::Score::kSigmoid,
                  .renormalises = settings.flag("norm_topk_prob", true),
                  .eps = 1e-6F,
                  .scale = static_cast<float>(settings.positive("routed_scaling_factor", 1))};
  if (settings.flag("use_expert_bias", true))
    mixture.choice_bias =
        Module::vector({"feed_forward.expert_bias", "exp_probs_b.bias"}, mixture.experts(), 0, Module::Holder::kBuffer);
  return mixture;
}

std::vector<bool> read_convolving_layers(const Settings& settings, int64_t depth) {
  const auto is_unlisted = [&](int64_t i) {
    return settings.has("full_attn_idxs") && std::ranges::count(settings.json()["full_attn_idxs"], Json(i)) == 0;
  };
  return llama::read_layer_types(settings, depth, "conv", is_unlisted);
}

void build(const Settings& settings, Config& config) {
  const bool has_experts = config.family->model_type == "lfm2_moe";
  llama::LayerSettings layer = llama::read_layer(settings, config, {.activation_key = nullptr, .eps_key = "norm_eps"});
  const int64_t hidden = config.hidden;
  config.tied = settings.flag("tie_embedding", config.tied);
  config.attention_dropout = 0;
  config.final_norm.name = {"model.embedding_norm", "token_embd_norm"};

  AttentionSettings& attention = layer.attention;
  attention.residual.before = layer.norm({"operator_norm", "attn_norm"}, hidden);
  attention.out.name.path = "self_attn.out_proj";
  attention.query_norm = layer.norm({"self_attn.q_layernorm", "attn_q_norm"}, attention.head_dim);
  attention.key_norm = layer.norm({"self_attn.k_layernorm", "attn_k_norm"}, attention.head_dim);
  attention.rope = read_rope(settings, config, attention.head_dim);
  const std::shared_ptr<const Block> attending = std::make_shared<Attention>(attention);
  const bool has_biases = settings.flag("conv_bias", false);
  const auto convolving = std::make_shared<ShortConvolution>(
      attention.residual, Module::linear({"conv.in_proj", "shortconv.in_proj"}, hidden, 3 * hidden, has_biases),
      convolution_module({"conv.conv", "shortconv.conv"}, hidden, settings.size("conv_L_cache", 3), has_biases),
      Module::linear({"conv.out_proj", "shortconv.out_proj"}, hidden, hidden, has_biases));

  const int64_t inner = has_experts ? settings.size("intermediate_size") : read_dense_width(settings);
  const GatedMlpSettings dense{.residual = {layer.norm({"ffn_norm", "ffn_norm"}, hidden)},
                               .gate_up = {Module::linear({"feed_forward.w1", "ffn_gate"}, hidden, inner),
                                           Module::linear({"feed_forward.w3", "ffn_up"}, hidden, inner)},
                               .down = Module::linear({"feed_forward.w2", "ffn_down"}, inner, hidden)};
  const MixtureSettings mixture = has_experts ? read_experts(settings, dense) : MixtureSettings();
  const int64_t dense_layers = has_experts ? settings.count("num_dense_layers", 2) : layer.depth;
  for (const bool convolves : read_convolving_layers(settings, layer.depth))
    experts::add_layer(convolves ? convolving : attending, config.depth < dense_layers ? nullptr : &mixture, dense,
                       config);
}

GgufModel describe(const Settings& settings, const Config& config) {
  const bool has_experts = config.family->model_type == "lfm2_moe";
  GgufModel model = llama::describe_sizes_in_gguf(settings, config, has_experts ? "lfm2moe" : "lfm2");
  describe_rope_in_gguf(settings, config, {}, model);
  const std::vector<bool> convolving = read_convolving_layers(settings, config.depth);
  llama::require_both_types_in_gguf(settings, convolving);
  // llama.cpp knows a convolution by its having no key heads.
  std::vector<int32_t> key_heads(config.depth,
                                 static_cast<int32_t>(std::get<int64_t>(model.keys.at("attention.head_count_kv"))));
  for (int64_t layer = 0; layer < config.depth; ++layer) {
    if (convolving[layer]) key_heads[layer] = 0;
  }
  model.keys["attention.head_count_kv"] = key_heads;
  if (std::get<int64_t>(model.keys.at("attention.key_length")) * settings.size("num_attention_heads") != config.hidden)
    settings.fail("head_dim", "is not `hidden_size` over the number of heads, which llama.cpp assumes");
  const int64_t taps = settings.size("conv_L_cache", 3);
  if (taps < 2) settings.fail("conv_L_cache", "is 1, and llama.cpp needs at least 2");
  model.keys["shortconv.l_cache"] = taps;
  if (!has_experts) {
    model.keys["feed_forward_length"] = read_dense_width(settings);
    return model;
  }
  const MixtureSettings mixture = read_experts(settings, experts::outline_of_mlp(config));
  experts::require_renormalising_in_gguf(settings, mixture);
  if (mixture.rule.scale != 1) settings.fail("routed_scaling_factor", "is not 1, which llama.cpp assumes");
  if (!mixture.choice_bias) settings.fail("use_expert_bias", "is false, but llama.cpp needs that bias");
  experts::describe_in_gguf(mixture, model);
  experts::describe_router_in_gguf(mixture, model);
  model.keys["leading_dense_block_count"] = settings.count("num_dense_layers", 2);
  return model;
}

const bool kAdded = add_family({
    .model_type = "lfm2",
    .language_model_class = "Lfm2ForCausalLM",
    .defaults =
        R"({"num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1000000,
                    "pad_token_id": 0, "tie_word_embeddings": true, "intermediate_size": 12288, "block_ffn_dim_multiplier": 1})",
    .build = build,
    .describe_gguf = describe,
});

const bool kAddedWithExperts = add_family({
    .model_type = "lfm2_moe",
    .language_model_class = "Lfm2MoeForCausalLM",
    .defaults =
        R"({"num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1000000,
                    "pad_token_id": 0, "tie_word_embeddings": true, "intermediate_size": 7168, "num_experts": 32,
                    "num_experts_per_tok": 4, "moe_intermediate_size": 1792})",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::lfm2
