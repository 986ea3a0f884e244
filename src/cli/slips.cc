#include "cli/slips.h"

#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <map>
#include <optional>

#include "base/error.h"
#include "base/spelling.h"
#include "recipe/schema.h"
#include "recipe/setting.h"

namespace shardtune::cli {
namespace {

std::string with_dashes(std::string name) {
  std::ranges::replace(name, '_', '-');
  return name;
}

// `name` is without its first dashes, like the result.
std::optional<std::string> flag_meant_by(const CLI::App& verb, const std::string& name) {
  std::vector<std::string> flags;
  for (const CLI::Option* option : verb.get_options()) {
    if (!option->get_group().empty()) std::ranges::copy(option->get_lnames(), std::back_inserter(flags));
  }
  const bool counts_ranks = name == "gpus" || name == "ranks" || name == "num-gpus" || name == "num-processes";
  if (std::optional<std::string> near = near_word(counts_ranks ? "nproc" : name, flags)) return near;
  // --temp for --temperature, and --max-new-tokens for --max-tokens.
  const std::vector<std::string> words = absl::StrSplit(name, '-');
  for (const std::string& flag : flags) {
    const std::vector<std::string> parts = absl::StrSplit(flag, '-');
    const bool has_parts = parts.size() > 1 && std::ranges::all_of(parts, [&](const std::string& part) {
                             return std::ranges::count(words, part) > 0;
                           });
    if (has_parts || (name.size() > 3 && parts.size() == 1 && flag.starts_with(name))) return flag;
  }
  return std::nullopt;
}

bool takes_keys(const CLI::App& verb) {
  return std::ranges::any_of(verb.get_options(), [](const CLI::Option* option) {
    return option->get_positional() && option->get_items_expected_max() > 1;
  });
}

// A flag that the verb lacks, with the word that may be its value.
struct StrayFlag {
  std::string written;  // Without a value.
  std::string name;
  std::optional<std::string> value;
  bool is_joined = false;  // By =.

  std::string text() const { return value ? written + (is_joined ? "=" : " ") + shell_quote(*value) : written; }
};

// What a flag that stands alone asks of its key, as --bf16 does.
std::optional<std::string> implied_value(const recipe::Key& key, const std::string& flag) {
  if (key.type == recipe::Type::kBoolean) return "true";
  if (std::ranges::count(key.choices, flag) > 0 || flag == "wandb" || flag == "mlflow") return flag;
  if (key.name == "lora.quantize" && (flag == "qlora" || flag == "load-in-4bit")) return "nf4";
  if (key.name == "lora.rank" && (flag == "lora" || flag.starts_with("use-"))) return "16";
  return std::nullopt;
}

std::optional<std::string> correction(const CLI::App& verb, StrayFlag flag) {
  const std::string name = with_dashes(flag.name);
  const bool takes_recipe = verb.get_option_no_throw("recipe") != nullptr;
  if (verb.get_option_no_throw(name) != nullptr || (takes_recipe && name == "config"))
    return fmt::format("{} as {} by itself", flag.text(), flag.value ? shell_quote(*flag.value) : "its value");
  if (const std::optional<std::string> meant = flag_meant_by(verb, name))
    return fmt::format("{} as --{}", flag.written, *meant);
  if (!takes_keys(verb)) return std::nullopt;
  const recipe::Key* key = recipe::likely_key(name);
  // Other tools' keys have dots too.
  if (key == nullptr && name.find('.') == std::string::npos) return std::nullopt;
  if (key != nullptr && key->name == "data.train" && verb.get_name() == "eval")
    key = recipe::find_key("data.validation");
  const std::optional<std::string> implied = key == nullptr ? std::nullopt : implied_value(*key, name);
  const std::optional<bool> is_on = recipe::read_boolean(flag.value.value_or(""));
  if (implied && !flag.is_joined && !is_on && key->name != "lora.rank") flag.value.reset();
  const std::string value = implied && is_on.value_or(!flag.value) ? *implied : flag.value.value_or("VALUE");
  return fmt::format("{} as {}", flag.text(), shell_quote((key == nullptr ? flag.name : key->name) + "=" + value));
}

}  // namespace

void check_verb(const CLI::App& app, const std::string& word) {
  static const std::map<std::string, std::string> other_names = {
      {"finetune", "train"}, {"fine-tune", "train"},  {"tune", "train"},     {"fit", "train"},
      {"sft", "train"},      {"evaluate", "eval"},    {"infer", "generate"}, {"predict", "generate"},
      {"upload", "push"},    {"pull", "download"},    {"list", "ls"},        {"ui", "studio"},
      {"webui", "studio"},   {"version", "--version"}};
  std::vector<std::string> verbs;
  for (const CLI::App* verb : app.get_subcommands({})) verbs.push_back(verb->get_name());
  if (word.starts_with('-') || std::ranges::count(verbs, word) > 0) return;
  if (word.find('=') != std::string::npos || word.ends_with(".yaml") || word.ends_with(".yml"))
    throw InputError("name a verb first, as in `shardtune train {}`", shell_quote(word));
  const std::optional<std::string> meant = other_names.contains(word) ? other_names.at(word) : near_word(word, verbs);
  if (meant) throw InputError("this version has no verb \"{}\"; did you mean `shardtune {}`?", word, *meant);
  throw InputError("this version has no verb \"{}\"; `shardtune --help` lists them", word);
}

void check_flags(const CLI::App& verb, std::span<const char* const> words) {
  std::vector<std::string> corrections;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string word = words[i];
    const size_t equals = word.find('=');
    StrayFlag flag{.written = word.substr(0, equals), .is_joined = equals != std::string::npos};
    const size_t start = flag.written.find_first_not_of('-');
    if (start == 0 || start > 2 || flag.written.find(' ') != std::string::npos) continue;
    if (const CLI::Option* known = verb.get_option_no_throw(flag.written)) {
      if (known->get_items_expected_min() > 0 && !flag.is_joined) ++i;
      continue;
    }
    flag.name = flag.written.substr(start);
    if (std::isalpha(static_cast<unsigned char>(flag.name.front())) == 0) continue;
    if (flag.is_joined) {
      flag.value = word.substr(equals + 1);
    } else if (const std::string next = i + 1 < words.size() ? words[i + 1] : "--";
               !next.starts_with("--") &&
               (next.find('=') == std::string::npos || recipe::find_key(next.substr(0, next.find('='))) == nullptr)) {
      flag.value = next;
    }
    if (const std::optional<std::string> text = correction(verb, flag)) corrections.push_back(*text);
  }
  if (corrections.empty()) return;
  const bool has_key = std::ranges::any_of(
      corrections, [](const std::string& text) { return text.find('=', text.rfind(" as ")) != std::string::npos; });
  throw InputError("{}; write {}", has_key ? "a recipe key takes no dashes" : verb.get_name() + " has no such flag",
                   fmt::join(corrections, ", and "));
}

void check_no_flag_is_key(const CLI::App& verb, std::span<const std::string> overrides) {
  // After a recipe they may be another tool's keys.
  const auto is_override = [](const std::string& word) { return word.find('=') != std::string::npos; };
  if (!std::ranges::all_of(overrides, is_override)) return;
  for (const std::string& word : overrides) {
    const std::string name = word.substr(0, word.find('='));
    if (recipe::find_key(name) != nullptr || recipe::is_section(name)) continue;
    const std::optional<std::string> flag = flag_meant_by(verb, with_dashes(name));
    if (!flag) continue;
    const bool takes_value = verb.get_option("--" + *flag)->get_items_expected_min() > 0;
    throw InputError("{} is a flag and no recipe key; write --{}{}", name, *flag,
                     takes_value ? " " + shell_quote(word.substr(name.size() + 1)) : "");
  }
}

}  // namespace shardtune::cli
