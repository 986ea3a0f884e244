// The schema table for people: as text for --help, and as Markdown.
#include "recipe/help.h"

#include <fmt/format.h>

#include <map>

#include "base/wrap.h"
#include "recipe/schema.h"
#include "recipe/setting.h"
#include "recipe/write.h"

namespace shardtune::recipe {
namespace {

constexpr size_t kHelpMargin = 31;

std::string with_default(const Key& key) {
  std::string fallback = default_text(key);
  std::erase(fallback, ' ');  // So that a list is one argument.
  return fallback.empty() ? key.name : key.name + "=" + fallback;
}

// The start of the key's own help, unless that would say too little or too much.
std::string gist_of(const Key& key) {
  static const std::map<std::string, std::string> gists = {
      {"model", "A Hub id, a folder, or a run to train further"},
      {"data.train", "A file, a folder or a Hub data set"},
      {"data.validation", "A file, or a fraction of data.train to hold out"},
      {"data.prompt", "The prompt's column"},
      {"data.split", "A split or a slice, as in train[:95%]"},
      {"data.system_prompt", "A system text for every sample"},
      {"data.template", "The model's own, chatml, plain or a .jinja file"},
      {"lora.rank", "LoRA's rank, such as 16; 0 trains all weights"},
      {"lora.quantize", "nf4 for QLoRA"},
      {"train.epochs", "Passes over the data, as in 3 or 0.5"},
      {"train.steps", "Optimizer steps, in place of epochs"},
      {"train.batch", "Samples in a step, over all ranks"},
      {"train.recompute", "Activation checkpointing"},
      {"optimizer.warmup_ratio", "The warm-up's part of the run, as in 0.03"},
      {"objective.name", "The loss, such as dpo or classification"},
      {"eval.best", "Keep the step with the best metric, such as loss"},
      {"eval.patience", "End after this many validations with no gain"},
      {"report.to", "Log to wandb or mlflow"},
      {"device", "cpu or cuda"},
      {"parallel.memory_limit", "The memory that a rank may use, as in 6GiB"},
      {"parallel.sharding", "The ZeRO stage"},
      {"parallel.offload", "none, cpu or disk"}};
  if (gists.contains(key.name)) return gists.at(key.name);
  return key.help.substr(0, std::min(key.help.find(". "), key.help.size() - 1));
}

std::string markdown(std::string_view text) {
  std::string out;
  for (const char c : text) {
    if (c == '<' || c == '|') out += '\\';
    out += c;
  }
  return out;
}

}  // namespace

std::string help_entry(std::string_view label, std::string_view text) {
  const std::string margin(kHelpMargin, ' ');
  const std::string start = wrap_words(fmt::format("  {}", label), "    ");
  if (text.empty()) return start + "\n";
  // Wrapped as if the label were one word that fills the margin.
  const std::string body =
      wrap_words(std::string(kHelpMargin - 1, '-').append(" ").append(text), margin).substr(kHelpMargin);
  return start.size() + 2 <= kHelpMargin ? fmt::format("{:{}}{}\n", start, kHelpMargin, body)
                                         : fmt::format("{}\n{}{}\n", start, margin, body);
}

std::string brief_keys_help(std::span<const std::string_view> names) {
  std::string text;
  for (const std::string_view name : names) {
    if (const Key* const key = find_key(name)) text += help_entry(with_default(*key), gist_of(*key));
  }
  return text;
}

std::string keys_help() {
  std::string text = "Recipe keys with their defaults. Set them in RECIPE or as key=value:\n";
  for (const Key& key : keys()) {
    // For the other types, the default and the help show what to write.
    const std::string values = key.type == Type::kChoice ? fmt::format(" One of {}.", accepted_values(key)) : "";
    text += help_entry(with_default(key), key.help + values);
  }
  return text;
}

std::string keys_reference() {
  std::string text = "| Key | Default | Values | Meaning |\n| --- | --- | --- | --- |\n";
  for (const Key& key : keys()) {
    const std::string fallback = default_text(key);
    text += fmt::format("| `{}` | {} | {} | {} |\n", key.name, fallback.empty() ? "no default" : "`" + fallback + "`",
                        accepted_values(key), markdown(key.help));
  }
  return text;
}

}  // namespace shardtune::recipe
