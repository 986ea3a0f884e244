#include "export/peft_config.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "model/adapter.h"
#include "model/adapter_method.h"

namespace shardtune::exporting {
namespace {

bool ends_with_part(const std::string& path, const std::string& end) {
  return path == end || path.ends_with("." + end);
}

bool matches(const text::tokenizer::Pattern& pattern, const std::string& text) {
  std::vector<text::TextSpan> found;
  pattern(text, found);
  return !found.empty();
}

void check_can_be_merged(const model::Settings& settings) {
  model::check_lora_on_unchanged_base(settings);
  for (const auto& [key, value] : settings.json().items()) {
    if (model::names_other_method(key) && model::is_set(value)) {
      settings.fail(key, "is set, so the adapter is more than a change of the weights; use it with PEFT instead");
    }
  }
  if (settings.flag("use_dora", false) && settings.flag("lora_bias", false)) {
    settings.fail("lora_bias", "is set together with `use_dora`, which PEFT does not allow; correct the file");
  }
}

}  // namespace

PeftConfig::PeftConfig(const fs::path& folder) : file_(folder / model::kAdapterConfigFile), settings_(file_) {
  check_can_be_merged(settings_);
  ranks_ = read_patterns("rank_pattern");
  alphas_ = read_patterns("alpha_pattern");
  targeted_ = read_selection("target_modules");
  excluded_ = read_selection("exclude_modules");
  for (std::string& name : read_names("target_parameters")) parameters_.names.insert(std::move(name));
  saved_ = read_names("modules_to_save");
}

PeftConfig::Pattern PeftConfig::whole_match(const std::string& expression, const std::string& key) const {
  return text::tokenizer::regex_pattern(fmt::format(R"(\A(?:{})\z)", expression), fmt::format("{}: `{}`", file_, key));
}

PeftConfig::KeyPatterns PeftConfig::read_patterns(const std::string& key) const {
  KeyPatterns patterns;
  const model::Settings section = settings_.section(key);
  for (const auto& [expression, value] : section.json().items()) {
    patterns.emplace_back(whole_match(fmt::format(R"((?:.*\.)?(?:{}))", expression), key), expression);
  }
  return patterns;
}

std::vector<std::string> PeftConfig::read_names(const std::string& key) const {
  // A lone name iterates as a list of one, and null as none.
  const Json names = settings_.json().value(key, Json());
  if (!std::ranges::all_of(names, &Json::is_string)) settings_.fail(key, "must be a list of module names");
  return {names.begin(), names.end()};
}

PeftConfig::Selection PeftConfig::read_selection(const std::string& key) const {
  const Json value = settings_.json().value(key, Json());
  if (value == "all-linear") return {};
  if (value.is_string()) return {.expression = whole_match(value, key)};
  const std::vector<std::string> names = read_names(key);
  return {{names.begin(), names.end()}};
}

bool PeftConfig::Selection::contains(const std::string& module) const {
  if (expression) return matches(expression, module);
  return std::ranges::any_of(names, [&](const std::string& name) { return ends_with_part(module, name); });
}

int64_t PeftConfig::rank(const std::string& module) const {
  for (const auto& [pattern, key] : ranks_) {
    if (matches(pattern, module)) return settings_.section("rank_pattern").size(key);
  }
  return settings_.size("r", 8);
}

float PeftConfig::scale(const std::string& module) const {
  const auto own = std::ranges::find_if(alphas_, [&](const auto& entry) { return matches(entry.first, module); });
  const double alpha =
      own == alphas_.end() ? settings_.number("lora_alpha", 8) : settings_.section("alpha_pattern").number(own->second);
  const auto r = static_cast<double>(rank(module));
  return static_cast<float>(alpha / (flag("use_rslora") ? std::sqrt(r) : r));
}

std::optional<bool> PeftConfig::targets(const std::string& module) const {
  const auto is_inside = [&](const std::string& name) {
    return ("." + module + ".").find("." + name + ".") != name.npos;
  };
  if (excluded_.contains(module) || std::ranges::any_of(saved_, is_inside)) return false;
  if (!targeted_.expression && targeted_.names.empty()) return std::nullopt;
  if (targeted_.expression || targeted_.names.contains(module)) return targeted_.contains(module);
  if (!targeted_.contains(module)) return false;
  const Json layers = settings_.json().value("layers_to_transform", Json());
  if (layers.empty()) return true;

  // Which number in a path is the layer's depends on PEFT's version, unless there is only one.
  std::vector<std::string> numbers;
  for (const auto part : std::views::split(module, '.')) {
    std::string word(part.begin(), part.end());
    if (word.find_first_not_of("0123456789") == std::string::npos) numbers.push_back(std::move(word));
  }
  if (numbers.size() != 1) return std::nullopt;
  if (std::ranges::none_of(layers, [&](const Json& layer) { return layer.dump() == numbers.front(); })) return false;
  const std::vector<std::string> stacks = read_names("layers_pattern");
  const auto holds_layer = [&](const std::string& stack) { return is_inside(stack + "." + numbers.front()); };
  return stacks.empty() || std::ranges::any_of(stacks, holds_layer) ? std::optional(true) : std::nullopt;
}

std::vector<std::string> PeftConfig::parameters_of(const std::string& module) const {
  std::set<std::string> paths;
  for (const std::string& name : parameters_.names) {
    std::string path = module + "." + name.substr(name.rfind('.') + 1);
    if (ends_with_part(path, name)) paths.insert(std::move(path));
  }
  return {paths.begin(), paths.end()};
}

bool PeftConfig::saves_whole(const std::string& module) const {
  return std::ranges::any_of(saved_,
                             [&](const std::string& name) { return (module + ".").find(name + ".") != name.npos; });
}

std::optional<std::vector<int64_t>> PeftConfig::token_rows(const std::string& module) const {
  constexpr const char* kKey = "trainable_token_indices";
  const Json all = settings_.json().value(kKey, Json());
  const Json* rows = all.is_array() ? &all : nullptr;
  for (auto entry = all.begin(); all.is_object() && entry != all.end(); ++entry) {
    if (module.ends_with(entry.key())) rows = &entry.value();
  }
  if (rows == nullptr) return std::nullopt;
  if (!rows->is_array() || !std::ranges::all_of(*rows, &Json::is_number_unsigned)) {
    settings_.fail(kKey, "must hold lists of token ids");
  }
  return rows->get<std::vector<int64_t>>();
}

}  // namespace shardtune::exporting
