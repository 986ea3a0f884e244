#include "recipe/recipe.h"

#include <map>

#include "base/error.h"
#include "base/log.h"
#include "recipe/assignment.h"
#include "recipe/schema.h"
#include "recipe/setting.h"

namespace shardtune::recipe {
namespace {

// The last assignment to each key, by the key's name.
using Given = std::map<std::string, Assignment>;

bool is_overridden(const Given& given, const std::string& name) {
  return given.contains(name) && given.at(name).is_override;
}

void check_combinations(const Recipe& recipe, const Given& given) {
  const model::LoraOptions& lora = recipe.lora;
  if (lora.init.empty() && lora.rank > 0 && lora.alpha == 0) {
    throw InputError("{}lora.alpha is 0, so the adapters would learn nothing; set lora.alpha=auto or a number above 0",
                     given.contains("lora.alpha") ? given.at("lora.alpha").place + ": " : "");
  }
  // A run or an adapter as `model` may yet bring a rank.
  std::error_code unreadable;
  const fs::path model = recipe.model;
  if (!fs::is_directory(model, unreadable) || fs::exists(model / "config.json", unreadable))
    warn_of_idle_lora_keys(recipe.lora);
  for (const char* name : {"report.project", "report.name", "report.mlflow_url", "report.wandb_entity"}) {
    if (recipe.report.to.empty() && is_overridden(given, name) && !is_overridden(given, "report.to"))
      log::warn("{} has no effect without report.to=mlflow or report.to=wandb", name);
  }
  if (recipe.train.steps && is_overridden(given, "train.epochs") && !is_overridden(given, "train.steps")) {
    log::warn("train.epochs has no effect while train.steps is {}; add train.steps=none", *recipe.train.steps);
  }
}

}  // namespace

// These only warn, since one override should be enough to turn a LoRA recipe into one that trains all weights.
void warn_of_idle_lora_keys(const model::LoraOptions& lora) {
  for (const auto& [name, is_set] : {std::pair{"alpha", lora.alpha != 0},
                                     {"targets", !lora.targets.empty()},
                                     {"dropout", lora.dropout > 0},
                                     {"dora", lora.dora},
                                     {"rslora", lora.rslora},
                                     {"token_rows", !lora.token_rows.empty()},
                                     {"modules_to_save", !lora.modules_to_save.empty()}}) {
    if (is_set && lora.init.empty() && lora.rank == 0)
      log::warn("lora.{} has no effect while lora.rank is 0, which trains all weights", name);
  }
}

void assign(Recipe& recipe, const std::string& key_and_value) {
  const Assignment assignment = parse_override(key_and_value);
  assignment.key->set(recipe, parse_setting(assignment));
}

Recipe read_recipe(const std::optional<fs::path>& file, std::span<const std::string> overrides,
                   const std::optional<Recipe>& start) {
  std::vector<Assignment> assignments;
  if (file) assignments = read_assignments(YamlTree(*file));
  for (const std::string& text : overrides) assignments.push_back(parse_override(text));
  return apply_assignments(assignments, start);
}

Recipe from_yaml(std::string_view yaml, const std::string& origin) {
  return apply_assignments(read_assignments(YamlTree(yaml, origin)));
}

Recipe apply_assignments(std::span<const Assignment> assignments, const std::optional<Recipe>& start) {
  Recipe recipe = start.value_or(Recipe());
  Given given;
  for (const Assignment& assignment : assignments) {
    const Setting setting = parse_setting(assignment);
    assignment.key->set(recipe, setting);
    given[assignment.key->name] = assignment;
  }
  for (const Key& key : keys()) {
    if (key.derive == nullptr) continue;
    const bool is_automatic =
        given.contains(key.name) ? std::holds_alternative<std::monostate>(parse_setting(given.at(key.name))) : !start;
    if (is_automatic) key.set(recipe, key.derive(recipe));
  }
  check_combinations(recipe, given);
  return recipe;
}

}  // namespace shardtune::recipe
