// gpt-oss: attention with sinks, and experts with biases and a clamped gate.
#include "model/families/experts.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::gpt_oss {
namespace {

Settings with_usual_rope(Settings settings) {
  if (!settings.has("rope_parameters")) {
    settings.add_defaults(Json::parse(
        R"({"rope_scaling": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}})"));
  }
  return settings;
}

std::vector<int64_t> read_windows(const Settings& settings, int64_t depth) {
  return llama::read_windows(settings, depth, llama::read_window(settings), [](int64_t i) { return i % 2 == 0; });
}

MixtureSettings read_experts(const Settings& settings, const GatedMlpSettings& dense) {
  MixtureSettings mixture =
      experts::read_mixture(settings, dense, {.router = "router", .inner_key = "intermediate_size"});
  mixture.router.has_bias = true;
  mixture.clamp = {static_cast<float>(settings.positive("swiglu_alpha", 1.702)),
                   static_cast<float>(settings.positive("swiglu_limit", 7))};
  for (Module* stack : {&mixture.up, &mixture.down}) {
    std::swap(stack->shape[1], stack->shape[2]);
    stack->kind = Module::Kind::kTransposedLinear;
    stack->has_bias = true;
    stack->stored_apart.clear();
  }
  return mixture;
}

void build(const Settings& given, Config& config) {
  const Settings settings = with_usual_rope(given);
  llama::LayerSettings layer = llama::read_layer(settings, config, {.activation_key = nullptr});
  const bool has_biases = settings.flag("attention_bias", true);
  layer.set_attention_biases(has_biases, has_biases);
  layer.mlp.residual.before = layer.norm({"post_attention_layernorm", "post_attention_norm"}, config.hidden);
  layer.attention.rope = read_rope(settings, config, layer.attention.head_dim);
  layer.attention.sinks = Module::vector({"self_attn.sinks", "attn_sinks.weight"}, layer.attention.heads, 0);
  layer.attention.sinks->start_spread = 1;

  const MixtureSettings mixture = read_experts(settings, layer.mlp);
  for (const int64_t window : read_windows(settings, layer.depth)) {
    layer.attention.window = window;
    experts::add_layer(std::make_shared<Attention>(layer.attention), &mixture, layer.mlp, config);
  }
}

GgufModel describe(const Settings& given, const Config& config) {
  const Settings settings = with_usual_rope(given);
  for (const auto& [key, usual] : {std::pair{"swiglu_alpha", 1.702}, {"swiglu_limit", 7.0}}) {
    if (settings.number(key, usual) != usual)
      settings.fail(key, fmt::format("is not {}, which llama.cpp assumes", usual));
  }
  if (!settings.flag("attention_bias", true))
    settings.fail("attention_bias", "is false, but llama.cpp needs the biases");
  GgufModel model = llama::describe_sizes_in_gguf(settings, config, "gpt-oss");
  describe_rope_in_gguf(settings, config, {.yarn = true, .untruncated_yarn = true}, model);
  llama::describe_windows_in_gguf(settings, read_windows(settings, config.depth), model);
  experts::describe_in_gguf(read_experts(settings, experts::outline_of_mlp(config)), model);
  model.biases = {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_inp", "ffn_gate_up_exps", "ffn_down_exps"};
  model.head = GgufModel::Head::kNeverTied;
  return model;
}

const bool kAdded = add_family({
    .model_type = "gpt_oss",
    .language_model_class = "GptOssForCausalLM",
    .classifier_class = "GptOssForSequenceClassification",
    .defaults = R"({"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
                    "rope_theta": 150000, "sliding_window": 128, "num_experts": 128, "num_experts_per_tok": 4})",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::gpt_oss
