#include "recipe/foreign/import.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/untrusted_json.h"
#include "recipe/foreign/axolotl.h"
#include "recipe/foreign/built_in.h"
#include "recipe/foreign/h2o.h"
#include "recipe/foreign/llama_factory.h"
#include "recipe/foreign/references.h"
#include "recipe/foreign/sharding_keys.h"
#include "recipe/foreign/torchtune.h"
#include "recipe/foreign/trl.h"

namespace shardtune::recipe::foreign {
namespace {

enum class Tool { kNative, kTorchtune, kH2o, kAxolotl, kLlamaFactory, kTrl };

// By keys that no native recipe has.
Tool tool_of(const YamlNode& root) {
  if (root.kind != YamlNode::Kind::kMap) return Tool::kNative;
  std::set<std::string> names;
  for (size_t i = 0; i + 1 < root.children.size(); i += 2) {
    const std::string& name = root.children[i]->text;
    names.insert(name);
    if (name == "problem_type" || name == "llm_backbone") return Tool::kH2o;
    const YamlNode& section = *root.children[i + 1];
    if (std::ranges::count(section.children, "_component_", &YamlNode::text) > 0) return Tool::kTorchtune;
  }
  // Their name for the model alone may be a slip in a native recipe.
  if (names.contains("base_model") && (names.contains("datasets") || names.contains("pretraining_dataset")))
    return Tool::kAxolotl;
  if (names.contains("model_name_or_path") &&
      (names.contains("dataset") || names.contains("stage") || names.contains("template")))
    return Tool::kLlamaFactory;
  if (names.contains("model_name_or_path") && names.contains("dataset_name")) return Tool::kTrl;
  return Tool::kNative;
}

// DeepSpeed needs one of the batch sizes, unless transformers adds it.
bool is_deepspeed_file(const fs::path& file) {
  if (absl::AsciiStrToLower(file.extension().string()) != ".json") return false;
  const std::string text = read_bounded_file(file, kMostBytes);
  const auto has = [&](std::string_view key) { return text.find(fmt::format("\"{}\"", key)) != std::string::npos; };
  return !has("deepspeed") &&
         (has("zero_optimization") || has("train_batch_size") || has("train_micro_batch_size_per_gpu"));
}

class Importer {
 public:
  explicit Importer(const Request& request) : request_(request) {}

  Imported run() {
    const TuneRecipe* tune_recipe = request_.tune_recipe.empty() ? nullptr : &find_tune_recipe(request_.tune_recipe);
    if (!request_.file.empty()) read_file();
    if (tune_recipe != nullptr && tool_ != Tool::kTorchtune)
      throw InputError("{0} is no torchtune config, as it has no _component_; use `shardtune train {0}`",
                       request_.file);
    // As in torchtune, deletions come first.
    Texts overrides(request_.overrides.begin(), request_.overrides.end());
    std::ranges::stable_partition(overrides, [](const std::string& text) { return text.starts_with('~'); });
    for (const std::string& text : overrides) apply_override(text);
    if (tool_ == Tool::kTorchtune) resolve_references(settings_);
    if (tool_ == Tool::kLlamaFactory) load_dataset_info(settings_);
    load_deepspeed_file(settings_);

    Translation keys(std::move(settings_));
    Imported imported;
    if (tool_ == Tool::kTorchtune) {
      translate_torchtune(keys, tune_recipe, request_.ranks);
      imported.report.tool = "torchtune";
      imported.wants_gpus = keys("device").is("cuda");
    } else if (tool_ == Tool::kH2o) {
      imported.listed_gpus = translate_h2o(keys);
      imported.report.tool = "H2O LLM Studio";
      imported.wants_gpus = imported.listed_gpus > 0;
    } else if (tool_ == Tool::kAxolotl) {
      translate_axolotl(keys, request_.ranks);
      imported.report.tool = "Axolotl";
    } else if (tool_ == Tool::kLlamaFactory) {
      translate_llama_factory(keys, request_.ranks);
      imported.report.tool = "LLaMA-Factory";
    } else if (tool_ == Tool::kTrl) {
      translate_trl(keys, request_.ranks);
      imported.report.tool = "TRL";
    }
    translate_megatron(keys);
    translate_deepspeed(keys, imported.listed_gpus > 0 ? imported.listed_gpus : request_.ranks);
    for (Value* value : keys.rest("")) {
      if (is_ignored(value->entry())) keys.unknown(*value, imported.report.tool);
    }
    auto [assignments, findings] = keys.finish(native_);
    imported.recipe = apply_assignments(assignments);
    imported.report.findings = std::move(findings);
    return imported;
  }

 private:
  // Whether the recipe's own tool lets this key pass, if it does not know it.
  bool is_ignored(const Entry& entry) const {
    if (entry.is_referred_to || find_key(entry.path) != nullptr || is_sharding_key(entry.path)) return false;
    if (tool_ == Tool::kH2o || tool_ == Tool::kAxolotl) return !entry.is_override;
    return tool_ == Tool::kTorchtune && !is_tune_argument(entry.path);
  }

  void read_file() {
    const std::string& name = request_.file;
    std::error_code unreadable;
    const bool exists = fs::exists(name, unreadable);
    // Only `run` prefers a built-in config to a file.
    const bool is_run = !request_.tune_recipe.empty();
    if (const std::optional<std::string> text = built_in_config(name); text && (is_run || !exists))
      return read(YamlTree(*text, name));
    if (is_run && !exists) {
      throw InputError("{} is neither a file nor a built-in config; the nearest that `shardtune ls` lists is {}", name,
                       nearest_built_in_config(name));
    }
    if (exists && is_deepspeed_file(name)) return settings_.put({.path = "deepspeed", .place = name, .texts = {name}});
    read(YamlTree(name));
  }

  void read(const YamlTree& tree) {
    tool_ = tool_of(tree.root());
    if (tool_ != Tool::kNative) return settings_.add("", tree, tree.root());
    native_ = read_assignments(tree, {is_sharding_key, [&](const std::string& path, const YamlNode& value) {
                                        settings_.add(path, tree, value);
                                      }});
  }

  void apply_override(std::string text) {
    if (tool_ == Tool::kTorchtune && text.starts_with('~')) return apply_tune_override(settings_, text);
    // NeMo's users write + to add a key.
    text.erase(0, std::min<size_t>(text.find_first_not_of('+'), 2));
    const auto [path, value] = split_override(text);
    const std::string place = fmt::format("override '{}'", text);
    if (is_native(path, value)) {
      native_.push_back(parse_override(text));
      // References to a key that both tools have follow it.
      const Entry* namesake = settings_.find(path);
      if (namesake != nullptr && !namesake->is_list && path != "device") settings_.add_override(path, value, place);
    } else if (tool_ == Tool::kTorchtune) {
      apply_tune_override(settings_, text);
    } else {
      settings_.add_override(path, value, place);
    }
  }

  // A misspelt key in a native section counts too, so that it is refused.
  bool is_native(const std::string& path, const std::string& value) const {
    if (is_sharding_key(path)) return false;
    if (tool_ == Tool::kNative) return true;
    const std::string section = path.substr(0, path.find('.'));
    if (tool_ == Tool::kH2o) return find_key(path) != nullptr || is_section(section);
    if (tool_ != Tool::kTorchtune) {
      // The run's length joins the foreign keys, as some of them are shares of it. Axolotl has an `optimizer`.
      if (path == "train.steps" || path == "train.epochs") return false;
      if (tool_ == Tool::kTrl && path == "objective.name") return false;  // It says what the other keys mean.
      return find_key(path) != nullptr || (is_section(section) && section != path);
    }
    const bool is_torchtunes = value == "null" || value == "None" || value.find("${") != std::string::npos ||
                               (path == "model" && value.starts_with("torchtune."));
    const bool is_shared = path == "model" || path == "seed" || path == "device" || section == "optimizer";
    return find_key(path) != nullptr ? !(is_shared && is_torchtunes) : is_section(section) && !is_shared;
  }

  const Request& request_;
  Tool tool_ = Tool::kNative;
  Settings settings_;
  std::vector<Assignment> native_;
};

}  // namespace

Imported import_recipe(const Request& request) { return Importer(request).run(); }

}  // namespace shardtune::recipe::foreign
