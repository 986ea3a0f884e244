#include "model/config.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "model/family.h"
#include "model/heads/head_settings.h"

namespace shardtune::model {
namespace {

const Family& family_of(const Settings& settings) {
  const std::string type = settings.text("model_type");
  const Family* const family = find_family(type);
  if (family != nullptr && !family->language_model_class.empty()) return *family;
  if (family != nullptr) {
    settings.fail(
        "model_type",
        fmt::format("is \"{}\", which transformers has only inside a larger model; use the whole of that", type));
  }
  settings.fail("model_type", fmt::format("is \"{}\", an architecture that shardtune does not know; use a model of "
                                          "one of the types {}",
                                          type, fmt::join(model_types(), ", ")));
}

void check_class(const Settings& settings, const Family& family) {
  const Json listed = settings.json().value("architectures", Json());
  if (!listed.is_array() || listed.empty()) return;
  const std::string classes = listed.dump();
  const auto mentions = [&](std::string_view name) { return !name.empty() && classes.find(name) != std::string::npos; };
  if (!mentions("ForCausalLM") && !mentions(family.language_model_class) && !is_classifier(settings)) {
    settings.fail("architectures",
                  fmt::format("is {}; use a ...ForCausalLM or a ...ForSequenceClassification", classes));
  }
  // Such a model borrows a known type's config, and computes something else.
  const auto is_exactly = [&](std::string_view name) { return mentions(fmt::format("\"{}\"", name)); };
  if (settings.has("auto_map") && !is_exactly(family.language_model_class) && !is_exactly(family.classifier_class)) {
    settings.fail("architectures", fmt::format("is {}, which runs code of its own (auto_map); use a model that "
                                               "transformers runs without trust_remote_code",
                                               classes));
  }
}

std::optional<PublishedCode> read_published_code(const Settings& settings) {
  // The second is MLX's.
  const char* const key = settings.either("quantization_config", "quantization");
  if (!settings.has(key)) return std::nullopt;
  const Json& how = settings.json()[key];
  const auto text = [&](const char* name) { return how.is_object() ? how.value(name, Json()) : Json(); };
  const bool is_fp8 = text("quant_method") == "fp8" && (text("fmt").is_null() || text("fmt") == "e4m3");
  if (!is_fp8 && text("quant_method") != "mxfp4") {
    std::vector<std::string> names;
    for (const char* name : {"quant_method", "quant_algo", "fmt"}) {
      if (text(name).is_string()) names.push_back(text(name).dump());
    }
    settings.fail(key,
                  fmt::format("marks a quantised model{}, and only FP8 and MXFP4 are read; use the one that it was "
                              "made from, with lora.quantize=nf4 to save memory",
                              names.empty() ? "" : fmt::format(" ({})", fmt::join(names, ", "))));
  }
  PublishedCode published{is_fp8 ? ops::Code::kFp8 : ops::Code::kMxfp4};
  for (const Json& path : text("modules_to_not_convert")) {
    if (path.is_string()) published.exceptions.push_back(path);
  }
  return published;
}

void check_is_causal(const Settings& settings) {
  // An image's tokens may see each other, but no row has an image.
  const Json both_ways = settings.json().value("use_bidirectional_attention", Json());
  if (both_ways == true || both_ways == "all" || !settings.flag("is_causal", true)) {
    settings.fail(settings.flag("is_causal", true) ? "use_bidirectional_attention" : "is_causal",
                  "lets tokens see later ones; use a model whose attention is causal");
  }
}

ops::DType read_stored_type(const Settings& settings, ops::DType fallback) {
  const std::string stored = settings.text("dtype", settings.text("torch_dtype", ""));
  return stored == "bfloat16"  ? ops::DType::kBF16
         : stored == "float16" ? ops::DType::kF16
         : stored == "float32" ? ops::DType::kF32
                               : fallback;
}

}  // namespace

std::pair<Settings, const Family*> text_model_of(const Settings& settings, const Family& family) {
  // Older configs have the text model's keys at the top.
  Settings text =
      family.text_types.empty() || !settings.has("text_config") ? settings : settings.section("text_config");
  const Family* own = &family;
  if (!family.text_types.empty()) {
    const std::string named = text.text("model_type", family.text_types.front());
    const bool is_listed = std::ranges::count(family.text_types, named) > 0;
    if (!is_listed && family.text_types.size() > 1)
      text.fail("model_type",
                fmt::format("is \"{}\"; use a model in which it is {}", named, fmt::join(family.text_types, " or ")));
    own = find_family(is_listed ? std::string_view(named) : family.text_types.front());
  }
  text.add_defaults(Json::parse(own->defaults));
  return {std::move(text), own};
}

bool PublishedCode::covers(const Module& module) const {
  const std::string path = "." + module.name.path + ".";
  const auto is_around = [&](const std::string& exception) { return path.find("." + exception + ".") != path.npos; };
  return (module.is_stack() || code == ops::Code::kFp8) && module.inputs() % group_of(code) == 0 &&
         module.inputs() * module.outputs() % ops::kBlockElements == 0 && std::ranges::none_of(exceptions, is_around);
}

Config Config::read(const fs::path& file) { return from(Settings(file)); }

Config Config::from(Settings settings) {
  Config config{.family = &family_of(settings)};
  settings.add_defaults(Json::parse(config.family->defaults));
  check_class(settings, *config.family);
  const auto [text, text_family] = text_model_of(settings, *config.family);
  config.text_family = text_family;
  config.published = read_published_code(settings);
  if (!config.published) config.published = read_published_code(text);
  check_is_causal(text);
  if (!text_family->reads_per_layer_config && !text.json().value("per_layer_config", Json()).empty())
    text.fail("per_layer_config", "gives layers settings of their own; use a model whose layers are alike");
  config.vocabulary = text.size("vocab_size");
  config.tied = settings.flag("tie_word_embeddings", false);
  if (is_classifier(settings)) config.head = read_head(settings);
  config.initializer_range = text.number("initializer_range", 0.02);
  // What a quantised release leaves in floats is bf16, whether or not it says so.
  config.stored =
      read_stored_type(settings, read_stored_type(text, config.published ? ops::DType::kBF16 : ops::DType::kF32));

  text_family->build(text, config);
  if (config.is_wrapped()) {
    // As transformers 4 saved them; and a text model alone has the last, in its files and its adapters.
    config.renamings.insert(config.renamings.begin(), {{config.root() + ".", "language_model.model."},
                                                       {config.root() + ".", "language_model."},
                                                       {"lm_head.", "language_model.lm_head."},
                                                       {config.root() + ".", "model."}});
    if (config.family->build != nullptr) config.family->build(settings, config);
  }
  if (config.attention_dropout >= 1) text.fail("attention_dropout", "must be below 1");
  expect(config.hidden > 0 && config.max_positions > 0 && config.final_norm.width == config.hidden,
         "a family that sets hidden, max_positions and final_norm");
  expect(!config.layers.empty() &&
             std::ranges::none_of(config.layers, [](const Layer& layer) { return layer.blocks.empty(); }),
         "a family that adds layers, each with blocks");
  return config;
}

Layer& Config::begin_layer() {
  const int64_t index = depth++;
  return layers.emplace_back(Name{fmt::format("{}.layers.{}", root(), index), fmt::format("blk.{}", index)});
}

std::vector<std::string> Config::spellings(const std::string& name) const {
  std::vector<std::string> all = {name};
  for (const auto& [in_model, in_files] : renamings) {
    const bool is_start = !in_model.starts_with('.');
    for (size_t i = 0, count = is_start ? 1 : all.size(); i < count; ++i) {
      const size_t at = is_start && !name.starts_with(in_model) ? std::string::npos : all[i].find(in_model);
      if (at != std::string::npos) all.push_back(std::string(all[i]).replace(at, in_model.size(), in_files));
    }
  }
  return all;
}

bool Config::is_other_part(const std::string& name) const {
  if (std::ranges::any_of(other_parts, [&](const std::string& part) { return name.find(part) != name.npos; }))
    return true;
  const auto is_of_a_further_layer = [&](const std::string& start) {
    return name.starts_with(start) && std::strtoll(&name[start.size()], nullptr, 10) >= depth;
  };
  return is_wrapped() && std::ranges::none_of(spellings(root() + ".layers."), is_of_a_further_layer);
}

Module within(const Layer& layer, Module module) {
  module.name.path = layer.name.path + "." + module.name.path;
  if (!layer.name.gguf.empty()) module.name.gguf = layer.name.gguf + "." + module.name.gguf;
  return module;
}

std::vector<Module> Config::layer_modules() const {
  std::vector<Module> all;
  for (const Layer& layer : layers) {
    for (const auto& block : layer.blocks) {
      for (const Module& module : block->modules()) {
        if (module.first_slice == 0) all.push_back(within(layer, module));
      }
    }
  }
  return all;
}

std::string Config::embedding_module() const { return std::string(family->embedding); }

std::string Config::root() const { return std::string(family->embedding.substr(0, family->embedding.rfind('.'))); }

std::vector<const Rope*> Config::ropes() const {
  std::vector<const Rope*> all;
  for (const Layer& layer : layers) {
    for (const auto& block : layer.blocks) {
      if (block->rope() != nullptr && std::ranges::count(all, block->rope()) == 0) all.push_back(block->rope());
    }
  }
  return all;
}

int64_t Config::position_limit() const {
  int64_t least = 0;
  for (const Layer& layer : layers) {
    for (const auto& block : layer.blocks) {
      const int64_t limit = block->position_limit();
      if (limit > 0 && (least == 0 || limit < least)) least = limit;
    }
  }
  return least;
}

}  // namespace shardtune::model
