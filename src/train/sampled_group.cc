#include "train/sampled_group.h"

#include <algorithm>
#include <ranges>

#include "objective/grpo.h"
#include "reward/settings.h"

namespace shardtune::training {
namespace {

template <typename T>
Json as_binary(const std::vector<T>& values) {
  const auto* const first = reinterpret_cast<const uint8_t*>(values.data());
  return Json::binary({first, first + values.size() * sizeof(T)});
}

template <typename T>
std::vector<T> from_binary(const Json& binary) {
  const std::vector<uint8_t>& bytes = binary.get_binary();
  std::vector<T> values(bytes.size() / sizeof(T));
  std::copy_n(bytes.data(), values.size() * sizeof(T), reinterpret_cast<uint8_t*>(values.data()));
  return values;
}

Json number_or_null(const std::optional<double>& value) { return value ? Json(*value) : Json(); }
std::optional<double> number_in(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<double>());
}

// Leaves out a mean of nothing.
void add_mean(Json& figures, const std::string& name, std::span<const std::optional<double>> values) {
  double sum = 0;
  for (const std::optional<double>& value : values) sum += value.value_or(0);
  const int64_t count = std::ssize(values) - std::ranges::count(values, std::optional<double>());
  if (count > 0) figures[name] = sum / static_cast<double>(count);
}

void add_figures_of_rewards(Json& figures, const SampledGroups& groups, const objective::ObjectiveOptions& objective) {
  const std::vector<std::optional<double>> totals = total_rewards(groups);
  add_mean(figures, "reward", totals);
  figures["reward_std"] = objective::Spread::of(totals).deviation;

  const std::vector<std::string> names = reward::names_of(objective.rewards);
  std::map<std::string, std::vector<std::optional<double>>> by_name;
  double without_signal = 0;
  int64_t without_verdict = 0;
  for (size_t first = 0; const SampledGroup& group : groups | std::views::values) {
    const std::span own = std::span(totals).subspan(first, group.rollouts.size());
    first += own.size();
    without_signal += objective::Spread::of(own).deviation == 0 ? 1 : 0;
    for (const Rollout& rollout : group.rollouts) {
      for (size_t i = 0; i < names.size(); ++i) by_name[reward::metric_of(names[i])].push_back(rollout.score.values[i]);
      without_verdict += !rollout.score.total && rollout.score.notes.contains("judge_reply") ? 1 : 0;
    }
    for (const auto& [name, value] : group.logged.items()) by_name[name].push_back(number_in(value));
  }
  figures["no_signal"] = without_signal / static_cast<double>(groups.size());
  if (without_verdict > 0) figures["judge_failures"] = without_verdict;
  for (const auto& [name, values] : by_name) add_mean(figures, name, values);
}

}  // namespace

std::string to_bytes(const SampledGroups& groups) {
  Json all = Json::array();
  for (const auto& [place, group] : groups) {
    Json rollouts = Json::array();
    for (const Rollout& rollout : group.rollouts) {
      Json values = Json::array();
      for (const std::optional<double>& value : rollout.score.values) values.push_back(number_or_null(value));
      rollouts.push_back({{"tokens", as_binary(rollout.tokens)},
                          {"log_probs", as_binary(rollout.log_probs)},
                          {"entropy", rollout.entropy},
                          {"cut_off", rollout.is_cut_off},
                          {"text", rollout.text},
                          {"total", number_or_null(rollout.score.total)},
                          {"values", values},
                          {"notes", rollout.score.notes}});
    }
    all.push_back({{"place", place}, {"rollouts", std::move(rollouts)}, {"logged", group.logged}});
  }
  std::string bytes;
  Json::to_cbor(all, bytes);
  return bytes;
}

SampledGroups groups_from(const std::string& bytes) {
  SampledGroups groups;
  for (const Json& stored : Json::from_cbor(bytes)) {
    SampledGroup& group = groups[stored.at("place").get<int64_t>()];
    group.logged = stored.at("logged");
    for (const Json& rollout : stored.at("rollouts")) {
      reward::Score score{.total = number_in(rollout.at("total")), .notes = rollout.at("notes")};
      for (const Json& value : rollout.at("values")) score.values.push_back(number_in(value));
      group.rollouts.push_back({from_binary<int32_t>(rollout.at("tokens")), from_binary<float>(rollout.at("log_probs")),
                                rollout.at("entropy"), rollout.at("cut_off"), rollout.at("text"), std::move(score)});
    }
  }
  return groups;
}

std::vector<std::optional<double>> total_rewards(const SampledGroups& groups) {
  std::vector<std::optional<double>> totals;
  for (const SampledGroup& group : groups | std::views::values) {
    for (const Rollout& rollout : group.rollouts) totals.push_back(rollout.score.total);
  }
  return totals;
}

Json figures_of(const SampledGroups& groups, const objective::ObjectiveOptions& objective) {
  Json figures = Json::object();
  if (objective.name == objective::Loss::kGrpo) add_figures_of_rewards(figures, groups, objective);
  double completions = 0;
  double tokens = 0;
  double cut_off = 0;
  double entropy = 0;
  for (const SampledGroup& group : groups | std::views::values) {
    for (const Rollout& rollout : group.rollouts) {
      ++completions;
      tokens += static_cast<double>(rollout.tokens.size());
      cut_off += rollout.is_cut_off ? 1 : 0;
      entropy += rollout.entropy;
    }
  }
  figures.update(
      {{"completion_tokens", tokens / completions}, {"cut_off", cut_off / completions}, {"entropy", entropy / tokens}});
  return figures;
}

std::string completion_lines(int64_t place, const SampledGroup& group, const data::Prompt& prompt,
                             std::span<const double> advantages, const objective::ObjectiveOptions& objective) {
  const std::vector<std::string> names = reward::names_of(objective.rewards);
  std::string lines;
  for (size_t i = 0; i < group.rollouts.size(); ++i) {
    const Rollout& rollout = group.rollouts[i];
    Json line = {{"group", place},
                 {"prompt", prompt.prompt},
                 {"expected", prompt.expected},
                 {"completion", rollout.text},
                 {"tokens", rollout.tokens.size()},
                 {"cut_off", rollout.is_cut_off}};
    if (objective.name == objective::Loss::kGrpo) {
      line.update({{"reward", number_or_null(rollout.score.total)}, {"advantage", advantages[i]}});
      for (size_t k = 0; k < names.size(); ++k) line["rewards"][names[k]] = number_or_null(rollout.score.values[k]);
      if (!rollout.score.notes.empty()) line["notes"] = rollout.score.notes;
    }
    lines += line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  }
  return lines;
}

}  // namespace shardtune::training
