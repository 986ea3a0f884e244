#include "recipe/key_tables.h"

namespace shardtune::recipe {
namespace {

using objective::RewardOptions;
using RewardTexts = std::vector<std::string>;

template <typename T>
Field<T> among_rewards(T RewardOptions::* member) {
  return field(&Recipe::objective, &objective::ObjectiveOptions::rewards, member);
}

// Unlike names, these may hold spaces and commas. With `is_list`, even one is written in brackets.
KeyBuilder reward_texts_key(std::string name, RewardTexts RewardOptions::* member, bool is_list, std::string help) {
  const auto get = [=](const Recipe& recipe) {
    const RewardTexts& texts = recipe.objective.rewards.*member;
    return texts.size() == 1 && !is_list ? Setting(texts.front()) : Member<RewardTexts>::load(texts);
  };
  const auto set = [=](Recipe& recipe, const Setting& setting) {
    RewardTexts& texts = recipe.objective.rewards.*member;
    texts = std::holds_alternative<RewardTexts>(setting) ? std::get<RewardTexts>(setting) : RewardTexts();
    if (const auto* one = std::get_if<std::string>(&setting)) texts = {*one};
  };
  return KeyBuilder({.name = std::move(name), .help = std::move(help), .takes_several = true, .get = get, .set = set});
}

KeyBuilder reward_weights_key(std::string name, std::string help) {
  const auto get = [](const Recipe& recipe) {
    return Member<std::vector<double>>::load(recipe.objective.rewards.weights);
  };
  const auto set = [](Recipe& recipe, const Setting& setting) {
    const auto* weights = std::get_if<std::vector<double>>(&setting);
    recipe.objective.rewards.weights = weights != nullptr ? *weights : std::vector<double>();
  };
  return KeyBuilder({.name = std::move(name), .type = Type::kNumbers, .help = std::move(help), .get = get, .set = set});
}

}  // namespace

std::vector<Key> reward_keys() {
  return {
      reward_texts_key("objective.reward", &RewardOptions::entries, /*is_list=*/true,
                       "The rewards of grpo: exact_match, number, pattern, json, length, judge, command, and Python "
                       "functions as FILE.py:NAME or MODULE:NAME. auto is the command if there is one, number if all "
                       "answers are numbers, and otherwise exact_match.")
          .unset_by("auto")
          .known_as({"reward_funcs", "rewards"}),
      reward_weights_key("objective.reward_weights",
                         "A weight for each reward, in their order. A command that is not listed comes last. none "
                         "gives each 1.")
          .unset_by("none")
          .at_least(-1e6)
          .at_most(1e6),
      reward_texts_key("objective.reward_command", &RewardOptions::command, /*is_list=*/false,
                       "A program that reads a line of JSON for each completion and prints its reward: a line for the "
                       "shell, or a list of its words.")
          .unset_by("none"),
      key("objective.reward_pattern", among_rewards(&RewardOptions::pattern),
          "The regular expression that the reward pattern looks for in a completion.")
          .unset_by("none"),
      key("objective.reward_length", among_rewards(&RewardOptions::length),
          "The number of tokens that the reward length likes best. 0 prefers the shortest."),
      key("objective.reward_timeout", among_rewards(&RewardOptions::timeout_ms),
          "How long a command or a function may take for each completion.")
          .duration()
          .at_least(100)
          .may_change(),
  };
}

}  // namespace shardtune::recipe
