// Mistral 3 wraps a Mistral or a Ministral 3, which is a Mistral whose queries grow with their position.
#include "model/families/llama.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::mistral3 {
namespace {

Settings with_usual_rope(Settings settings) {
  if (!settings.has("rope_scaling")) {
    settings.add_defaults(Json::parse(R"({"rope_parameters": {"type": "yarn", "rope_theta": 1000000, "factor": 16,
        "original_max_position_embeddings": 16384, "mscale_all_dim": 1, "mscale": 1, "llama_4_scaling_beta": 0.1}})"));
  }
  return settings;
}

void build(const Settings& given, Config& config) {
  const Settings settings = with_usual_rope(given);
  llama::LayerSettings layer = llama::read_layer(settings, config);
  const auto rope = std::make_shared<Rope>(*read_rope(settings, config, layer.attention.head_dim));
  rope->query_growth = static_cast<float>(rope_section(settings).number("llama_4_scaling_beta"));
  rope->query_period = rope_section(settings).size("original_max_position_embeddings");
  layer.attention.rope = rope;
  llama::add_layers(layer, std::vector(layer.depth, llama::read_window(settings)), config);
}

GgufModel describe(const Settings& given, const Config& config) {
  const Settings settings = with_usual_rope(given);
  GgufModel model = llama::describe_gguf(settings, config, "mistral3");
  describe_rope_in_gguf(settings, config, {.yarn = true}, model);
  llama::describe_layout_in_gguf(model);
  llama::limit_context_in_gguf(settings, config, model);
  // llama.cpp has one length for YaRN and for the queries' growth.
  const Rope& rope = *config.ropes().front();
  if (settings.size("original_max_position_embeddings", rope.query_period) != rope.query_period)
    settings.fail("original_max_position_embeddings", "differs from that of the RoPE settings, and llama.cpp has one");
  model.keys["rope.scaling.original_context_length"] = rope.query_period;
  model.keys["attention.temperature_scale"] = rope.query_growth;
  // Ollama computes this architecture itself, and has keys of its own.
  model.keys["rope.scaling_beta"] = rope.query_growth;
  for (const std::string key : {"mscale", "mscale_all_dim"})
    model.keys["rope.scaling." + key] = rope_section(settings).number(key, 0);
  return model;
}

const bool kAddedText = add_family({
    .model_type = "ministral3",
    .language_model_class = "Ministral3ForCausalLM",
    .classifier_class = "Ministral3ForSequenceClassification",
    .defaults = R"({"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
                    "pad_token_id": 11})",
    .build = build,
    .describe_gguf = describe,
});

const bool kAdded = add_family(wrapper_family({
    .model_type = "mistral3",
    .language_model_class = "Mistral3ForConditionalGeneration",
    .defaults = R"({"tie_word_embeddings": true})",
    .text_types = {"mistral", "ministral3"},
}));

}  // namespace
}  // namespace shardtune::model::mistral3
