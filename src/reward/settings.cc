#include "reward/settings.h"

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/caller.h"
#include "base/environment.h"
#include "base/log.h"
#include "base/quantity.h"
#include "data/text_tools.h"
#include "reward/built_in.h"
#include "reward/final_number.h"
#include "reward/judge.h"
#include "reward/source.h"

namespace shardtune::reward {
namespace {

using Kind = Entry::Kind;

// In the order of the kinds.
constexpr std::array<std::string_view, 7> kRewardNames = {"exact_match", "number", "pattern", "json",
                                                          "length",      "judge",  "command"};
// Where a function is that shardtune.train() was given.
constexpr std::string_view kPassedPlace = "python";

bool is_dotted_name(std::string_view text) {
  const auto is_part = [](unsigned char c) { return absl::ascii_isalnum(c) || c == '_' || c == '.' || c >= 0x80; };
  return !text.empty() && std::ranges::all_of(text, is_part);
}

// Why the reward `number` has nothing to compare with in a row that has an answer.
std::string lack_of_number(const data::Prompt& prompt) {
  const std::string_view answer = answer_in(prompt.expected);
  const std::string shown = data::excerpt(answer);
  if (answer.find_first_of("0123456789") == std::string_view::npos)
    return fmt::format("{} has no number in its answer {}", prompt.place, shown);
  if (is_numeric_answer(with_decimal_points(answer, /*is_certain=*/true))) {
    return fmt::format("{} has no clear number in its answer {} (its file does not tell what is the decimal mark)",
                       prompt.place, shown);
  }
  return fmt::format("{} has no single plain number in its answer {}", prompt.place, shown);
}

bool looks_numeric(const std::string& answer) {
  return is_numeric_answer(answer) || is_numeric_answer(with_decimal_points(answer, /*is_certain=*/true));
}

// A model that answers in sentences never matches a number exactly, so a few odd rows must not bring that reward.
std::string usual_reward(const data::Dataset& prompts) {
  int64_t answered = 0;
  int64_t numeric = 0;
  std::string first_blank;
  std::string first_odd;
  for (int64_t i = 0; i < prompts.size(); ++i) {
    const data::Prompt prompt = prompts.prompt(i);
    const std::vector<std::string> answers = answers_of(prompt);
    if (answers.empty() && first_blank.empty()) first_blank = prompt.place;
    if (answers.empty()) continue;
    ++answered;
    const bool is_numeric = std::ranges::any_of(answers, looks_numeric);
    numeric += is_numeric ? 1 : 0;
    if (!first_odd.empty()) continue;
    if (numbers_of(prompt).empty()) {
      first_odd = lack_of_number(prompt);
    } else if (!is_numeric && std::ranges::none_of(answers, is_quantity)) {
      first_odd = fmt::format("{} has the answer {}, which is no number", prompt.place, data::excerpt(answers[0]));
    }
  }
  if (answered == 0) {
    throw InputError(
        "{} has no answer to compare completions with, and no reward is named; name the answers' column with "
        "data.answer, or set objective.reward or objective.reward_command",
        first_blank);
  }
  if (!first_blank.empty()) {
    throw InputError("{} has no answer to compare completions with, though others have; fill it in, or remove the row",
                     first_blank);
  }
  if (2 * numeric <= answered) return "exact_match";
  if (first_odd.empty()) return "number";
  throw InputError(
      "{}, but most answers look like numbers; write it as in -1234.5, or compare texts too with "
      "objective.reward=[number,exact_match]",
      first_odd);
}

void check_function(const Entry& entry) {
  if (entry.kind == Kind::kPassed && std::ranges::count(Caller::get().rewards(), entry.name) == 0) {
    throw InputError(
        "objective.reward has {0}:{1}, a function that is passed in Python; pass it again in objective={{\"reward\": "
        "[...]}}, or name its file, as in rewards.py:{1}",
        kPassedPlace, entry.name);
  }
  if (std::error_code unreadable; entry.where.ends_with(".py") && !fs::is_regular_file(entry.where, unreadable))
    throw InputError("objective.reward: there is no file {}; correct its path", entry.where);
}

// The rows on which a reward has nothing to compare with.
struct Gaps {
  std::string reward;
  bool needs_number = false;
  int64_t rows = 0;
  std::string first;  // Where, and what it lacks.
};

// Among other rewards, one may decline some rows, as in a mix of tasks. But each row needs a reward, and each reward a
// row.
void check_answers(std::vector<Gaps> all, bool has_other_reward, const data::Dataset& prompts) {
  constexpr std::string_view kFix = "name the answers' column with data.answer, or choose another objective.reward";
  for (int64_t i = 0; i < prompts.size() && !all.empty(); ++i) {
    const data::Prompt prompt = prompts.prompt(i);
    const bool has_answer = !answers_of(prompt).empty();
    const auto lack = [&] { return has_answer ? lack_of_number(prompt) : prompt.place + " has no answer"; };
    bool is_scored = has_other_reward;
    for (Gaps& gaps : all) {
      const bool compares = gaps.needs_number ? !numbers_of(prompt).empty() : has_answer;
      if (!compares && gaps.rows++ == 0) gaps.first = lack();
      is_scored = is_scored || compares;
    }
    if (!is_scored)
      throw InputError("{}, which the reward '{}' needs; correct the row, {}", lack(), all[0].reward, kFix);
  }
  for (const Gaps& gaps : all) {
    if (gaps.rows == 0) continue;
    if (gaps.rows == prompts.size() || gaps.reward == "judge")
      throw InputError("{}, which the reward '{}' needs; {}", gaps.first, gaps.reward, kFix);
    log::warn("the reward '{}' declines {}: {}", gaps.reward, counted(gaps.rows, "row"), gaps.first);
  }
}

}  // namespace

Entry Entry::parse(const std::string& text) {
  if (const auto* known = std::ranges::find(kRewardNames, text); known != kRewardNames.end())
    return {static_cast<Kind>(known - kRewardNames.begin()), text, ""};
  if (const size_t colon = text.rfind(':'); colon != std::string::npos) {
    const std::string where = text.substr(0, colon);
    const std::string name = text.substr(colon + 1);
    if (is_dotted_name(name) && where == kPassedPlace) return {Kind::kPassed, name, ""};
    if (is_dotted_name(name) && (where.ends_with(".py") || is_dotted_name(where)))
      return {Kind::kImported, name, where};
  }
  throw InputError(
      "objective.reward has '{}'; use {}, or a Python function as in rewards.py:my_reward, and write several as [a,b]",
      text, fmt::join(kRewardNames, ", "));
}

objective::RewardOptions resolve(objective::RewardOptions options, const data::Dataset& prompts) {
  if (!options.command.empty() && !has(options, Kind::kCommand)) options.entries.emplace_back("command");
  if (options.entries.empty() && !options.pattern.empty())
    throw InputError("objective.reward_pattern is set, but no reward is named; add objective.reward=[pattern]");
  if (options.entries.empty()) options.entries = {usual_reward(prompts)};
  for (const std::string& entry : options.entries) {
    Entry::parse(entry);
    if (std::ranges::count(options.entries, entry) > 1)
      throw InputError("objective.reward has {} twice; keep one, and weigh it with objective.reward_weights", entry);
  }
  if (!options.weights.empty() && options.weights.size() != options.entries.size()) {
    throw InputError("objective.reward_weights has {}; give one for each of the rewards {}",
                     counted(std::ssize(options.weights), "weight"), fmt::join(options.entries, ", "));
  }
  return options;
}

void check(const objective::ObjectiveOptions& objective, const recipe::EvalOptions& eval,
           const data::Dataset& prompts) {
  const objective::RewardOptions& options = objective.rewards;
  if (!options.pattern.empty() && !has(options, Kind::kPattern))
    throw InputError("objective.reward_pattern is set, but not used; add pattern to objective.reward");
  if (options.length > 0 && !has(options, Kind::kLength))
    throw InputError("objective.reward_length is set, but not used; add length to objective.reward");
  std::vector<Gaps> comparing;
  for (const std::string& text : options.entries) {
    const Entry entry = Entry::parse(text);
    if ((entry.kind == Kind::kCommand || entry.kind == Kind::kImported) && environment_variable(kNoCodeVariable)) {
      throw InputError(
          "the reward '{}' runs a program, which the studio and {} forbid; if you trust it, train from the command "
          "line",
          entry.name, kNoCodeVariable);
    }
    check_function(entry);
    if (entry.kind == Kind::kCommand) check_command(options.command);
    if (entry.kind == Kind::kPattern) std::ignore = Pattern(options.pattern);
    const bool judge_compares = entry.kind == Kind::kJudge && Judge(eval).needs_expected();
    if (judge_compares || entry.kind == Kind::kExactMatch || entry.kind == Kind::kNumber)
      comparing.push_back({.reward = entry.name, .needs_number = entry.kind == Kind::kNumber});
  }
  check_answers(comparing, comparing.size() < options.entries.size(), prompts);
}

std::vector<std::string> names_of(const objective::RewardOptions& options) {
  std::vector<std::string> names;
  for (const std::string& text : options.entries) {
    const std::string own = Entry::parse(text).name;
    std::string name = own;
    for (int number = 2; std::ranges::count(names, name) > 0; ++number) name = fmt::format("{}_{}", own, number);
    names.push_back(name);
  }
  return names;
}

std::string metric_of(std::string_view name) { return fmt::format("rewards/{}", name); }

bool has(const objective::RewardOptions& options, Kind kind) {
  return std::ranges::any_of(options.entries, [&](const std::string& text) { return Entry::parse(text).kind == kind; });
}

}  // namespace shardtune::reward
