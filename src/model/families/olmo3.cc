// OLMo 3: Llama with its norms after the branches, norms over all the heads, and windows in three layers of four.
#include "model/families/llama.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::olmo3 {
namespace {

// What transformers gives the layers with a window, whatever `rope_theta` is, unless `rope_parameters` says.
constexpr double kSlidingTheta = 500000;

bool slides(int64_t layer) { return (layer + 1) % 4 != 0; }

void build(const Settings& settings, Config& config) {
  llama::LayerSettings layer = llama::read_layer(settings, config);
  const bool has_biases = settings.flag("attention_bias", false);
  layer.set_attention_biases(has_biases, has_biases);
  AttentionSettings& attention = layer.attention;
  attention.residual = {.after = layer.norm({"post_attention_layernorm", "post_attention_norm"}, config.hidden)};
  layer.mlp.residual = {.after = layer.norm({"post_feedforward_layernorm", "post_ffw_norm"}, config.hidden)};
  attention.query_norm = layer.norm({"self_attn.q_norm", "attn_q_norm"}, attention.query_width());
  attention.key_norm = layer.norm({"self_attn.k_norm", "attn_k_norm"}, attention.key_width());
  const RopeByLayerType ropes = read_rope_by_layer_type(settings, config, attention.head_dim, kSlidingTheta);
  for (const int64_t window : llama::read_windows(settings, layer.depth, llama::read_window(settings), slides)) {
    attention.window = window;
    attention.rope = window > 0 ? ropes.sliding : ropes.full;
    llama::add_layer(layer, config);
  }
}

// llama.cpp runs it as OLMo 2 with windows, whose layers share one theta and never scale it.
GgufModel describe(const Settings& settings, const Config& config) {
  if (settings.flag("attention_bias", false)) settings.fail("attention_bias", "is set, which llama.cpp ignores");
  const int64_t window = settings.size("sliding_window");
  const std::vector<bool> sliding = llama::read_layer_types(settings, config.depth, "sliding_attention", slides);
  if (llama::period_in_gguf(settings, sliding) != 4)
    settings.fail("layer_types", "must have full_attention in every fourth layer and no other, as llama.cpp does");
  GgufModel model = llama::describe_gguf(settings, config, "olmo2");
  const double theta = describe_rope_in_gguf(settings, config, {.yarn = true}, model);
  if (sliding_theta_in_gguf(settings, kSlidingTheta) != theta)
    settings.fail("rope_parameters", "must give the sliding layers the others' theta, as llama.cpp does");
  model.keys["attention.sliding_window"] = window;
  model.head = GgufModel::Head::kNeverTied;
  return model;
}

const bool kAdded = add_family({
    .model_type = "olmo3",
    .language_model_class = "Olmo3ForCausalLM",
    .classifier_class = "Olmo3ForSequenceClassification",
    .defaults = R"({"pad_token_id": 1, "rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": 500000})",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::olmo3
