#include "export/companion_files.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/json.h"
#include "base/quantity.h"
#include "base/untrusted_json.h"
#include "data/encode/default_system.h"
#include "data/text_tools.h"
#include "export/base_names.h"
#include "model/adapter.h"
#include "model/heads/head_settings.h"
#include "text/chat_template.h"

namespace shardtune::exporting {
namespace {

constexpr int64_t kMostCompanionBytes = int64_t{128} << 20;  // The largest tokenizers take a third of it.
constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kTemplate = "chat_template.jinja";
constexpr const char* kMoreTemplates = "additional_chat_templates";

bool is_one_of(const std::string& name, std::initializer_list<const char*> patterns) {
  return std::ranges::any_of(patterns, [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; });
}

bool is_vocabulary(const std::string& name) {
  return is_one_of(name, {"tokenizer.json", "*.model", "tokenizer.model.v*", "*.tiktoken", "vocab.json", "vocab.txt",
                          "tekken.json"});
}

bool is_of_tokenizer(const std::string& name) {
  return is_vocabulary(name) ||
         is_one_of(name, {kTokenizerConfig, "merges.txt", "special_tokens_map.json", "added_tokens.json"});
}

bool is_template(const std::string& name) {
  return is_one_of(name, {kTemplate, "chat_template.json", "additional_chat_templates/*.jinja"});
}

std::vector<std::string> companions_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::path& place : {folder, folder / kMoreTemplates}) {
    std::error_code absent;
    for (const fs::directory_entry& entry : fs::directory_iterator(place, absent)) {
      const std::string name = (place == folder ? fs::path() : kMoreTemplates) / entry.path().filename();
      if (is_companion(name) && entry.exists() && !entry.is_directory()) names.push_back(name);
    }
  }
  return names;
}

bool is_not_code(const std::string& name) { return !name.ends_with(".py"); }

SmallFiles read_companions(const fs::path& folder, bool (*is_wanted)(const std::string&)) {
  SmallFiles files;
  int64_t bytes = 0;
  for (const std::string& name : companions_in(folder)) {
    if (!is_wanted(name)) continue;
    bytes += std::ssize(files[name] = read_bounded_file(folder / name, kMostCompanionBytes));
    if (bytes > kMostCompanionBytes) {
      throw InputError("the tokenizer and other small files of {} come to over {}; use another copy of the model",
                       folder.string(), format_bytes(kMostCompanionBytes));
    }
  }
  return files;
}

void overlay(SmallFiles& files, const SmallFiles& own) {
  const std::optional<std::string> base_template = chat_template_in(files);
  const bool has_vocabulary = std::ranges::any_of(own, [](const auto& file) { return is_vocabulary(file.first); });
  const bool has_template = chat_template_in(own).has_value();
  std::erase_if(files, [&](const auto& file) {
    return (has_vocabulary && is_of_tokenizer(file.first)) || (has_template && is_template(file.first));
  });
  for (const auto& [name, contents] : own) {
    if (!is_licence(name) || !files.contains(name)) files[name] = contents;
  }
  if (base_template && !chat_template_in(files)) files[kTemplate] = *base_template;
}

std::string generation_config_from(const Json& config) {
  Json generation = Json::object();
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}) {
    for (const Json* settings : {&text_settings(config), &config}) {
      if (!settings->value(key, Json()).is_null()) generation[key] = settings->at(key);
    }
  }
  // transformers then takes whatever else it finds in config.json, as it does without this file.
  generation["_from_model_config"] = true;
  return generation.dump(2) + "\n";
}

}  // namespace

bool is_licence(const std::string& name) { return is_one_of(name, {"LICEN[CS]E*", "NOTICE*", "USE_POLICY*"}); }

SmallFiles licence_files(const fs::path& folder) { return read_companions(folder, is_licence); }

bool is_companion(const std::string& name) {
  return is_of_tokenizer(name) || is_template(name) || is_licence(name) ||
         is_one_of(name,
                   {kGenerationConfig, model::kHeadConfigFile, model::kBaseDigestFile, "*processor_config.json",
                    "audio_tokenizer_config.json", "configuration*.py", "model*.py", "tokeniz*.py", "*processing*.py"});
}

fs::path tokenizer_folder(const Source& base, const Source* adapter) {
  return adapter != nullptr && std::ranges::any_of(companions_in(adapter->folder), is_vocabulary) ? adapter->folder
                                                                                                  : base.folder;
}

SmallFiles own_companions(const fs::path& folder) { return read_companions(folder, is_not_code); }

SmallFiles companion_files(const Source& base, const Source* adapter, const Json& config) {
  SmallFiles files = read_companions(base.folder, config.contains("auto_map") ? is_companion : is_not_code);
  // Whoever trusts the base's code has not agreed to run that of the adapter's author.
  if (adapter != nullptr) overlay(files, own_companions(adapter->folder));
  files.erase(model::kHeadConfigFile);  // What it says is in `config` by now.
  files.erase(model::kBaseDigestFile);
  if (!files.contains(kGenerationConfig)) files[kGenerationConfig] = generation_config_from(config);
  return files;
}

void settle_chat_template(SmallFiles& files, const std::string& default_system) {
  for (auto& [name, contents] : files) {
    if (name.ends_with(".jinja")) contents = data::with_default_system(contents, default_system);
  }
  if (!files.contains(kTemplate) || !files.contains(kTokenizerConfig) || !data::is_utf8(files[kTemplate])) return;
  nlohmann::json config = parse_large_table(files[kTokenizerConfig], kTokenizerConfig);
  if (std::exchange(config["chat_template"], files[kTemplate]) != files[kTemplate])
    files[kTokenizerConfig] = config.dump(2) + "\n";
}

std::optional<std::string> chat_template_in(const SmallFiles& files) {
  if (files.contains(kTemplate)) return files.at(kTemplate);
  for (const char* name : text::kTemplateConfigs) {
    if (!files.contains(name)) continue;
    // A tokenizer's config may list tens of thousands of added tokens.
    using Table = nlohmann::json;
    const Table templates = parse_large_table(files.at(name), name).value("chat_template", Table());
    // A lone template iterates as a list of one.
    for (const Table& entry : templates) {
      const bool is_default = entry.is_object() && entry.value("name", Table()) == "default";
      const Table source = is_default ? entry.value("template", Table()) : entry;
      if (source.is_string()) return source.get<std::string>();
    }
  }
  return std::nullopt;
}

}  // namespace shardtune::exporting
