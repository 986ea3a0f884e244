// DeepSeek V2 and V3: latent attention, and experts that are chosen from groups beside shared ones.
#include <cmath>

#include "model/blocks/latent_attention.h"
#include "model/families/experts.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::deepseek {
namespace {

// transformers' own for the norms on the latents, whatever `rms_norm_eps` is.
constexpr float kLatentEps = 1e-6F;

// YaRN may sharpen the whole of a score, and not only its rotated part.
float read_scale(const Settings& settings, int64_t size) {
  const Settings rope = rope_section(settings);
  const bool is_scaled = rope.text(rope.either("rope_type", "type"), "default") != "default";
  const double weight = is_scaled ? rope.number("mscale_all_dim", 0) : 0;
  const double gain = weight > 0 ? 1 + 0.1 * weight * std::log(std::max(rope.positive("factor"), 1.0)) : 1;
  return static_cast<float>(gain * gain / std::sqrt(size));
}

LatentAttentionSettings read_attention(const Settings& settings, const Config& config, const NormModule& before) {
  LatentAttentionSettings own{.residual = {before},
                              .heads = settings.size("num_attention_heads"),
                              .plain_dim = settings.size("qk_nope_head_dim", 128),
                              .rotated_dim = settings.size("qk_rope_head_dim", 64),
                              .value_dim = settings.size("v_head_dim", 128)};
  if (settings.size("num_key_value_heads", own.heads) != own.heads)
    settings.fail("num_key_value_heads", "must equal `num_attention_heads` under latent attention");
  for (const auto& [key, size] : {std::pair{"qk_nope_head_dim", own.plain_dim},
                                  {"qk_rope_head_dim", own.rotated_dim},
                                  {"v_head_dim", own.value_dim}}) {
    if (size % 2 != 0) settings.fail(key, fmt::format("is {} but must be even", size));
  }
  const bool has_biases = settings.flag("attention_bias", false);
  const int64_t queries = own.heads * (own.plain_dim + own.rotated_dim);
  own.query = Module::linear({"self_attn.q_proj", "attn_q"}, config.hidden, queries);
  if (settings.has("q_lora_rank")) {
    const int64_t rank = settings.size("q_lora_rank");
    own.query = Module::linear({"self_attn.q_a_proj", "attn_q_a"}, config.hidden, rank, has_biases);
    own.query_expansion = {{{"self_attn.q_a_layernorm", "attn_q_a_norm"}, rank, kLatentEps},
                           Module::linear({"self_attn.q_b_proj", "attn_q_b"}, rank, queries)};
  }
  const int64_t rank = settings.size("kv_lora_rank", 512);
  own.latent = Module::linear({"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"}, config.hidden, rank + own.rotated_dim,
                              has_biases);
  own.expansion = {
      {{"self_attn.kv_a_layernorm", "attn_kv_a_norm"}, rank, kLatentEps},
      Module::linear({"self_attn.kv_b_proj", "attn_kv_b"}, rank, own.heads * (own.plain_dim + own.value_dim))};
  own.out = Module::linear({"self_attn.o_proj", "attn_output"}, own.heads * own.value_dim, config.hidden, has_biases);
  own.rope = read_rope(settings, config, own.rotated_dim);
  own.scale = read_scale(settings, own.plain_dim + own.rotated_dim);
  return own;
}

void read_router_of_v2(const Settings& settings, MixtureSettings& mixture) {
  mixture.rule = {.renormalises = false, .scale = static_cast<float>(settings.positive("routed_scaling_factor", 1))};
  mixture.router.keeps_fp32 = true;
  const std::string method = settings.text("topk_method", "greedy");
  if (method == "group_limited_greedy") return experts::read_groups(settings, /*group_leaders=*/1, mixture);
  if (method != "greedy")
    settings.fail("topk_method", fmt::format("is {:?}; use greedy or group_limited_greedy", method));
}

// Without the shared ones.
MixtureSettings read_experts(const Settings& settings, const GatedMlpSettings& dense, bool is_v2) {
  MixtureSettings mixture = experts::read_mixture(settings, dense, {.count_key = "n_routed_experts"});
  is_v2 ? read_router_of_v2(settings, mixture) : experts::read_biased_sigmoid_router(settings, mixture);
  return mixture;
}

void build(const Settings& settings, Config& config) {
  const bool is_v2 = config.family->model_type == "deepseek_v2";
  llama::read_outline(settings, config);
  if (settings.text("hidden_act", "silu") != "silu")
    settings.fail("hidden_act", "is not silu; use a model with that one");
  const auto norm = [&](Name name) {
    return NormModule{std::move(name), config.hidden, static_cast<float>(settings.number("rms_norm_eps", 1e-6))};
  };
  const auto mlp = [&](const char* path, const char* gguf_suffix, int64_t inner) {
    GatedMlpSettings own = llama::make_mlp(path, gguf_suffix, config.hidden, inner, ops::Gate::kSilu);
    own.gate_up[0].has_bias = own.gate_up[1].has_bias = own.down.has_bias = is_v2 && settings.flag("mlp_bias", false);
    return own;
  };
  config.final_norm = norm({"model.norm", "output_norm"});
  LatentAttentionSettings attention = read_attention(settings, config, norm({"input_layernorm", "attn_norm"}));
  attention.rotates_neighbours = is_v2 || settings.flag("rope_interleave", true);
  GatedMlpSettings dense = mlp("mlp", "", settings.size("intermediate_size"));
  dense.residual.before = norm({"post_attention_layernorm", "ffn_norm"});

  MixtureSettings mixture = read_experts(settings, dense, is_v2);
  mixture.shared = mlp("mlp.shared_experts", "_shexp", mixture.down.inputs() * settings.size("n_shared_experts"));

  const auto mixer = std::make_shared<LatentAttention>(attention);
  const int64_t depth = read_depth(settings, "num_hidden_layers");
  const int64_t dense_layers = settings.count("first_k_dense_replace", 0);
  for (int64_t i = 0; i < depth; ++i) experts::add_layer(mixer, i < dense_layers ? nullptr : &mixture, dense, config);
  if (!is_v2) config.other_parts = {fmt::format("model.layers.{}.", depth)};  // It predicts a second token.
}

// llama.cpp takes one weight of YaRN's gain, for the whole of a score.
void describe_rope(const Settings& settings, const Config& config, GgufModel& model) {
  describe_rope_in_gguf(settings, config, {.yarn = true}, model);
  if (!model.keys.contains("rope.scaling.type")) return;
  const Settings rope = rope_section(settings);
  if (std::get<std::string>(model.keys.at("rope.scaling.type")) != "yarn")
    rope.fail(rope.either("rope_type", "type"), "is not yarn or default, as llama.cpp needs it for DeepSeek");
  const double weight = rope.number("mscale_all_dim", 0);
  if (weight == 0 || config.ropes().front()->gain != 1)
    rope.fail("mscale_all_dim", "must be above 0 and equal `mscale`, with no `attention_factor`, as llama.cpp assumes");
  model.keys.erase("rope.scaling.attn_factor");
  model.keys["rope.scaling.yarn_log_multiplier"] = 0.1 * weight;
}

// llama.cpp attends to the latents themselves, as one key head. It multiplies each query by its head's part of the
// keys' expansion, and the result by that of the values'.
void describe_attention(const Settings& settings, const Config& config, GgufModel& model) {
  const LatentAttentionSettings own = read_attention(settings, config, {});
  if (config.final_norm.eps != kLatentEps)
    settings.fail("rms_norm_eps", "is not the 1e-6 of the latents' norms, and llama.cpp has one for all");
  if (config.family->model_type != "deepseek_v2" && !settings.flag("rope_interleave", true))
    settings.fail("rope_interleave", "is false, which llama.cpp ignores");
  const bool is_taken_for_lite = config.depth == 26 || config.depth == 27;
  if (is_taken_for_lite && own.query_expansion)
    settings.fail("q_lora_rank", "is set, which llama.cpp ignores in a model of 26 or 27 layers");
  const int64_t rank = own.expansion.norm.width;
  model.keys["attention.head_count_kv"] = int64_t{1};
  model.keys["attention.q_lora_rank"] = own.query_expansion ? own.query_expansion->norm.width : 0;
  model.keys["attention.kv_lora_rank"] = rank;
  model.keys["attention.key_length"] = rank + own.rotated_dim;
  model.keys["attention.value_length"] = rank;
  model.keys["attention.key_length_mla"] = own.plain_dim + own.rotated_dim;
  model.keys["attention.value_length_mla"] = own.value_dim;
  model.keys["rope.dimension_count"] = own.rotated_dim;
  model.pieces["attn_kv_b"] = {
      {.name = "attn_k_b", .outputs = gguf_range(0, own.plain_dim), .heads = own.heads, .transposed = true},
      {.name = "attn_v_b", .outputs = gguf_range(own.plain_dim, own.value_dim), .heads = own.heads}};
}

GgufModel describe(const Settings& settings, const Config& config) {
  GgufModel model = llama::describe_outline_in_gguf(config, "deepseek2");
  model.keys["feed_forward_length"] = settings.size("intermediate_size");
  model.keys["attention.head_count"] = settings.size("num_attention_heads");
  describe_attention(settings, config, model);
  describe_rope(settings, config, model);
  const MixtureSettings mixture =
      read_experts(settings, experts::outline_of_mlp(config), config.family->model_type == "deepseek_v2");
  if (mixture.rule.group_leaders == 1 && mixture.rule.open_groups < mixture.rule.groups)
    settings.fail("topk_method", "ranks groups by their best expert, and llama.cpp by their best two");
  experts::describe_in_gguf(mixture, model);
  experts::describe_router_in_gguf(mixture, model);
  model.keys["expert_shared_count"] = settings.size("n_shared_experts");
  model.keys["leading_dense_block_count"] = settings.count("first_k_dense_replace", 0);
  return model;
}

const bool kAddedV2 = add_family({
    .model_type = "deepseek_v2",
    .language_model_class = "DeepseekV2ForCausalLM",
    .classifier_class = "DeepseekV2ForSequenceClassification",
    .defaults =
        R"({"q_lora_rank": 1536, "n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407})",
    .build = build,
    .describe_gguf = describe,
});

const bool kAddedV3 = add_family({
    .model_type = "deepseek_v3",
    .language_model_class = "DeepseekV3ForCausalLM",
    .classifier_class = "DeepseekV3ForSequenceClassification",
    .defaults =
        R"({"max_position_embeddings": 4096, "q_lora_rank": 1536, "n_routed_experts": 256, "n_shared_experts": 1,
                    "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4,
                    "routed_scaling_factor": 2.5, "first_k_dense_replace": 3})",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::deepseek
