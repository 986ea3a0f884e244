// gpt-oss: attention with sinks, and experts with biases and a clamped gate.
#include "model/families/experts.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::gpt_oss {
namespace {

void build(const Settings& given, Config& config) {
  Settings settings = given;
  if (!settings.has("rope_parameters")) {
    settings.add_defaults(Json::parse(
        R"({"rope_scaling": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}})"));
  }
  llama::LayerSettings layer = llama::read_layer(settings, config, {.activation_key = nullptr});
  const bool has_biases = settings.flag("attention_bias", true);
  layer.set_attention_biases(has_biases, has_biases);
  layer.attention.rope = read_rope(settings, config, layer.attention.head_dim);
  layer.attention.sinks = Module::vector({"self_attn.sinks", "attn_sinks.weight"}, layer.attention.heads, 0);
  layer.attention.sinks->start_spread = 1;

  MixtureSettings mixture =
      experts::read_mixture(settings, layer.mlp, {.router = "router", .inner_key = "intermediate_size"});
  mixture.router.has_bias = true;
  mixture.clamp = {static_cast<float>(settings.positive("swiglu_alpha", 1.702)),
                   static_cast<float>(settings.positive("swiglu_limit", 7))};
  for (Module* stack : {&mixture.up, &mixture.down}) {
    std::swap(stack->shape[1], stack->shape[2]);
    stack->kind = Module::Kind::kTransposedLinear;
    stack->has_bias = true;
    stack->stored_apart.clear();
  }
  const auto slides = [](int64_t i) { return i % 2 == 0; };
  for (const int64_t window : llama::read_windows(settings, layer.depth, llama::read_window(settings), slides)) {
    layer.attention.window = window;
    experts::add_layer(std::make_shared<Attention>(layer.attention), &mixture, layer.mlp, config);
  }
}

const bool kAdded = add_family({
    .model_type = "gpt_oss",
    .language_model_class = "GptOssForCausalLM",
    .classifier_class = "GptOssForSequenceClassification",
    .defaults = R"({"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
                    "rope_theta": 150000, "sliding_window": 128, "num_experts": 128, "num_experts_per_tok": 4})",
    .build = build,
});

}  // namespace
}  // namespace shardtune::model::gpt_oss
