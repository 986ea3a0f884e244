#include "model/config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "model/settings_file.h"

namespace shardtune::model {
namespace {

// Long wavelengths are stretched by the factor, short ones are kept, and those between are blended.
float llama3_frequency(float frequency, const Settings& rope, double original_positions) {
  const double low = rope.positive("low_freq_factor");
  const double high = rope.positive("high_freq_factor");
  if (high < low) rope.fail("high_freq_factor", "must not be below `low_freq_factor`");
  const double turns = original_positions * frequency / (2 * std::numbers::pi);
  const double kept = turns >= high ? 1 : std::max(0.0, (turns - low) / (high - low));
  return static_cast<float>(kept * frequency + (1 - kept) * frequency / rope.positive("factor"));
}

// transformers 4 writes `rope_theta` and `rope_scaling`; version 5 puts both in `rope_parameters`.
std::vector<float> read_rope(const Settings& settings, const Config& config) {
  const Settings rope =
      settings.section(settings.section("rope_scaling").json().empty() ? "rope_parameters" : "rope_scaling");
  const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(type_key, "default");
  if (type != "default" && type != "linear" && type != "llama3") {
    rope.fail(type_key, fmt::format("is \"{}\"; use a model whose RoPE type is default, linear or llama3", type));
  }
  for (const Settings* place : {&settings, &rope}) {
    if (place->number("partial_rotary_factor", 1) != 1) {
      place->fail("partial_rotary_factor", "is not 1; use a model that rotates whole heads");
    }
  }
  const auto theta = static_cast<float>(rope.positive("rope_theta", settings.positive("rope_theta", 10000)));
  const std::string original_key = "original_max_position_embeddings";
  const int64_t original_positions = settings.size(original_key, rope.size(original_key, config.max_positions));

  std::vector<float> frequencies;
  for (int64_t j = 0; j < config.head_dim; j += 2) {
    // In fp32, as the model was trained.
    float frequency = 1 / std::pow(theta, static_cast<float>(j) / static_cast<float>(config.head_dim));
    if (type == "linear") frequency /= static_cast<float>(rope.positive("factor"));
    if (type == "llama3") frequency = llama3_frequency(frequency, rope, original_positions);
    frequencies.push_back(frequency);
  }
  return frequencies;
}

void check_family(const Settings& settings) {
  const std::string family = settings.text("model_type");
  if (family != "llama") {
    settings.fail("model_type", fmt::format("is \"{}\", an architecture that shardtune does not know; use a model of "
                                            "the type \"llama\", such as Llama 2 or 3, SmolLM2 or TinyLlama",
                                            family));
  }
  const Json classes = settings.json().value("architectures", Json());
  if (classes.is_array() && !classes.empty() && classes.dump().find("ForCausalLM") == std::string::npos) {
    settings.fail("architectures",
                  fmt::format("is {}; use a model that generates text, a LlamaForCausalLM", classes.dump()));
  }
  if (settings.has("quantization_config")) {
    settings.fail("quantization_config", "marks a quantised model; use the one that it was made from");
  }
  const std::string activation = settings.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    settings.fail("hidden_act", fmt::format("is \"{}\"; use a model whose activation is silu", activation));
  }
}

}  // namespace

Config Config::read(const fs::path& file) {
  const Settings settings(file);
  check_family(settings);
  Config config;
  config.vocabulary = settings.size("vocab_size");
  config.hidden = settings.size("hidden_size");
  config.intermediate = settings.size("intermediate_size");
  config.layers = settings.size("num_hidden_layers");
  config.heads = settings.size("num_attention_heads");
  config.key_heads = settings.size("num_key_value_heads", config.heads);
  config.head_dim = settings.size("head_dim", config.hidden / config.heads);
  config.max_positions = settings.size("max_position_embeddings", 2048);
  config.norm_eps = static_cast<float>(settings.number("rms_norm_eps", 1e-6));
  config.tied = settings.flag("tie_word_embeddings", false);
  config.attention_bias = settings.flag("attention_bias", false);
  config.mlp_bias = settings.flag("mlp_bias", false);
  config.attention_dropout = settings.number("attention_dropout", 0);
  config.initializer_range = settings.number("initializer_range", 0.02);
  const std::string stored = settings.text("dtype", settings.text("torch_dtype", ""));
  if (stored == "bfloat16") config.stored = ops::DType::kBF16;
  if (stored == "float16") config.stored = ops::DType::kF16;
  if (config.heads % config.key_heads != 0) {
    settings.fail("num_key_value_heads",
                  fmt::format("is {} but must divide the {} heads", config.key_heads, config.heads));
  }
  if (config.head_dim % 2 != 0) settings.fail("head_dim", fmt::format("is {} but RoPE needs it even", config.head_dim));
  config.rope_frequencies = read_rope(settings, config);
  return config;
}

}  // namespace shardtune::model
