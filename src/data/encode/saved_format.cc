#include "data/encode/saved_format.h"

#include <array>

#include "base/json.h"
#include "base/untrusted_json.h"
#include "data/encode/default_system.h"
#include "hub/names.h"
#include "text/chat_template.h"

namespace shardtune::data {
namespace {

constexpr const char* kConfig = "tokenizer_config.json";
constexpr std::array kTokenizerFiles = {"tokenizer.json",    "tokenizer.model", "special_tokens_map.json",
                                        "added_tokens.json", "vocab.json",      "merges.txt"};

// As in transformers, any template in a file puts those of the config out of use.
NamedTemplates named_templates_of(const fs::path& base) {
  NamedTemplates templates;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(base / kNamedTemplates, absent)) {
    const fs::path& file = entry.path();
    if (file.extension() == ".jinja") templates[file.stem()] = read_file(file);
  }
  if (!templates.empty() || fs::exists(base / "chat_template.jinja")) return templates;
  for (const char* name : text::kTemplateConfigs) {
    if (fs::exists(base / name) && !read_large_table(base / name).value("chat_template", nlohmann::json()).is_null())
      return named_templates_in(read_file(base / name));
  }
  return templates;
}

// A processor would prefer a template in its config, or in chat_template.json, to the one that training used.
void copy_processor_files(const fs::path& base, const fs::path& folder) {
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(base, absent)) {
    const std::string name = entry.path().filename();
    if (!hub::is_processor_file(name) || !entry.is_regular_file()) continue;
    Json config = name == "processor_config.json" ? read_json_object(entry) : Json::object();
    if (config.erase("chat_template") > 0) {
      write_json_file(folder / name, config);
    } else {
      write_file_atomically(folder / name, read_file(entry));
    }
  }
}

}  // namespace

void copy_tokenizer_files(const fs::path& base, const fs::path& folder, bool name_generic_class,
                          const std::string& chat_template) {
  // Read and written, since fs::copy would carry over the cache's read-only permissions.
  for (const char* name : kTokenizerFiles) {
    if (fs::exists(base / name)) write_file_atomically(folder / name, read_file(base / name));
  }
  copy_processor_files(base, folder);
  if (!chat_template.empty()) write_file_atomically(folder / "chat_template.jinja", chat_template);
  if (!fs::exists(base / kConfig)) return;
  Json config = read_json_object(base / kConfig);
  config.erase("chat_template");
  // Ollama's converter looks nowhere else.
  if (!chat_template.empty()) config["chat_template"] = chat_template;
  if (name_generic_class) {
    config["tokenizer_class"] = "PreTrainedTokenizerFast";
    // In transformers 4 that class would also return token_type_ids, which decoders refuse.
    config.emplace("model_input_names", Json::array({"input_ids", "attention_mask"}));
  }
  write_json_file(folder / kConfig, config);
}

NamedTemplates named_templates_in(std::string_view tokenizer_config) {
  using SortedJson = nlohmann::json;
  const SortedJson listed = parse_large_table(tokenizer_config, kConfig).value("chat_template", SortedJson());
  NamedTemplates templates;
  for (const auto& [key, entry] : listed.items()) {
    const SortedJson name = entry.is_object() ? entry.value("name", SortedJson()) : SortedJson(key);
    const SortedJson source = entry.is_object() ? entry.value("template", SortedJson()) : entry;
    // The name becomes that of a file.
    if (name.is_string() && source.is_string() && name != "default" && hub::is_safe_name(name.get<std::string>()))
      templates[name.get<std::string>()] = source.get<std::string>();
  }
  return templates;
}

void copy_named_templates(const fs::path& base, const fs::path& folder, const std::string& default_system) {
  for (const auto& [name, source] : named_templates_of(base)) {
    create_folder(folder / kNamedTemplates);
    write_file_atomically(folder / kNamedTemplates / (name + ".jinja"), with_default_system(source, default_system));
  }
}

void name_eos_token(const fs::path& folder, const std::string& token) {
  for (const char* name : {kConfig, "special_tokens_map.json"}) {
    if (!fs::exists(folder / name)) continue;
    Json config = read_json_object(folder / name);
    config["eos_token"] = token;
    write_json_file(folder / name, config);
  }
}

}  // namespace shardtune::data
