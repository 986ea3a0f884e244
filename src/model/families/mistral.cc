// Mistral: Llama with a sliding window in every layer.
#include "model/families/llama.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::mistral {
namespace {

void build(const Settings& settings, Config& config) {
  llama::LayerSettings layer = llama::read_layer(settings, config);
  layer.attention.rope = read_rope(settings, config, layer.attention.head_dim);
  const auto slides = [](int64_t /*layer*/) { return true; };
  llama::add_layers(layer, llama::read_windows(settings, layer.depth, llama::read_window(settings), slides), config);
}

GgufModel describe(const Settings& settings, const Config& config) {
  GgufModel model = llama::describe_gguf(settings, config, "llama");
  describe_rope_in_gguf(settings, config, {.yarn = true}, model);
  llama::describe_layout_in_gguf(model);
  llama::limit_context_in_gguf(settings, config, model);
  return model;
}

const bool kAdded = add_family({
    .model_type = "mistral",
    .language_model_class = "MistralForCausalLM",
    .classifier_class = "MistralForSequenceClassification",
    .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096})",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::mistral
