// Muse Glimmer: gated attention with no RoPE in its global layers, and norms on both sides of each branch.
#include "model/families/llama.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::muse_glimmer {
namespace {

// transformers reads `layer_rope_theta` only for its zeros.
bool has_rope(const Settings& settings, int64_t layer, int64_t depth, bool usual) {
  if (!settings.has("layer_rope_theta")) return usual;
  const Json& thetas = settings.json()["layer_rope_theta"];
  if (!thetas.is_array() || std::ssize(thetas) != depth)
    settings.fail("layer_rope_theta", fmt::format("must list a number for each of the {} layers", depth));
  return thetas[layer].is_number() && thetas[layer] != 0;
}

void build(const Settings& settings, Config& config) {
  using enum NormModule::Kind;
  llama::LayerSettings layer = llama::read_layer(settings, config, {kRmsFromOne, "hidden_activation"});
  const auto norm_after = [&](Name name) {
    return NormModule{std::move(name), config.hidden, static_cast<float>(settings.number("post_norm_eps", 1e-8)),
                      kRmsFromOne};
  };
  const bool has_biases = settings.flag("attention_bias", false);
  layer.set_attention_biases(has_biases, has_biases);
  AttentionSettings& attention = layer.attention;
  attention.projected = AttentionSettings::Projected::kGatesLast;
  attention.query_key_value.push_back(
      Module::linear({"self_attn.gate_proj", "attn_gate"}, config.hidden, attention.query_width()));
  attention.query_norm = attention.key_norm = NormModule{{}, attention.head_dim, layer.norm_eps, kRmsWithoutGains};
  attention.scale *= static_cast<float>(settings.positive("qk_scale_factor", 3.87));
  attention.residual.after = norm_after({"post_attention_layernorm", "post_attention_norm"});
  layer.mlp.residual = {layer.norm({"pre_feedforward_layernorm", "ffn_norm"}, config.hidden),
                        norm_after({"post_feedforward_layernorm", "post_ffw_norm"})};
  config.final_norm.kind = kRms;
  config.embedding_norm_eps = layer.norm_eps;
  config.logit_scale = static_cast<float>(settings.positive("output_multiplier", 0.19611613513818404));
  config.logit_cap = static_cast<float>(settings.positive("final_logit_softcapping", 20));

  const std::shared_ptr<const Rope> rope = read_rope(settings, config, attention.head_dim);
  const auto is_local = [&](int64_t i) { return (layer.depth - 1 - i) % 4 != 0; };
  for (const int64_t window : llama::read_windows(settings, layer.depth, llama::read_window(settings), is_local)) {
    attention.window = window;
    attention.rope = has_rope(settings, config.depth, layer.depth, is_local(config.depth)) ? rope : nullptr;
    llama::add_layer(layer, config);
  }
}

const bool kAddedText = add_family({
    .model_type = "muse_glimmer_text",
    .defaults = R"({"num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
                    "sliding_window": 2048})",
    .build = build,
});

const bool kAdded = add_family(wrapper_family({
    .model_type = "muse_glimmer",
    .language_model_class = "MuseGlimmerForConditionalGeneration",
    .text_types = {"muse_glimmer_text"},
}));

}  // namespace
}  // namespace shardtune::model::muse_glimmer
