// SmolLM3: Llama in which some layers have no RoPE.
#include <algorithm>

#include "model/families/llama.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::smollm3 {
namespace {

// Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE.
std::vector<bool> read_rope_layers(const Settings& settings, int64_t depth) {
  std::vector<bool> has_rope;
  if (!settings.has("no_rope_layers")) {
    const int64_t interval = settings.size("no_rope_layer_interval", 4);
    for (int64_t layer = 0; layer < depth; ++layer) has_rope.push_back((layer + 1) % interval != 0);
    return has_rope;
  }
  const Json& listed = settings.json()["no_rope_layers"];
  if (!listed.is_array() || std::ssize(listed) < depth || !std::ranges::all_of(listed, &Json::is_number_integer))
    settings.fail("no_rope_layers", fmt::format("must list a 0 or a 1 for each of the {} layers", depth));
  for (int64_t layer = 0; layer < depth; ++layer) has_rope.push_back(listed[layer] != 0);
  return has_rope;
}

void build(const Settings& settings, Config& config) {
  llama::LayerSettings layer = llama::read_layer(settings, config);
  const bool has_biases = settings.flag("attention_bias", false);
  layer.set_attention_biases(has_biases, has_biases);
  layer.set_mlp_biases(settings.flag("mlp_bias", false));
  const std::shared_ptr<const Rope> rope = read_rope(settings, config, layer.attention.head_dim);
  const std::vector<bool> has_rope = read_rope_layers(settings, layer.depth);
  const int64_t window = settings.flag("use_sliding_window", false) ? llama::read_window(settings) : 0;
  const std::vector<int64_t> windows =
      llama::read_windows(settings, layer.depth, window, [&](int64_t index) { return !has_rope[index]; });
  for (int64_t index = 0; index < layer.depth; ++index) {
    layer.attention.rope = has_rope[index] ? rope : nullptr;
    layer.attention.window = windows[index];
    llama::add_layer(layer, config);
  }
}

GgufModel describe(const Settings& settings, const Config& config) {
  llama::refuse_windows_in_gguf(settings);
  for (int64_t index = 0; const bool has_rope : read_rope_layers(settings, config.depth)) {
    if (has_rope != (++index % 4 != 0))
      settings.fail("no_rope_layers", "must leave RoPE out of every fourth layer, as llama.cpp does");
  }
  GgufModel model = llama::describe_gguf(settings, config, "smollm3");
  describe_rope_in_gguf(settings, config, {.yarn = true}, model);
  model.interleaves_heads = true;
  return model;
}

const bool kAdded = add_family({
    .model_type = "smollm3",
    .language_model_class = "SmolLM3ForCausalLM",
    .classifier_class = "SmolLM3ForSequenceClassification",
    .defaults = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768, "pad_token_id": 128004,
                    "tie_word_embeddings": true, "rope_theta": 2000000})",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::smollm3
