#include "reward/built_in.h"

#include <oniguruma.h>

#include <algorithm>
#include <array>

#include "base/log.h"
#include "data/text_tools.h"
#include "reward/final_number.h"
#include "reward/source.h"

namespace shardtune::reward {
namespace {

constexpr unsigned long kMostBacktracks = 20'000'000;
constexpr unsigned int kDeepestBacktracking = 4'000'000;

const OnigUChar* onig_bytes(std::string_view text) {
  return reinterpret_cast<const OnigUChar*>(text.empty() ? "" : text.data());
}

// A lone number or word is JSON too, but a model that is paid for those learns nothing.
bool is_json_document(std::string_view text) {
  return (text.starts_with('{') || text.starts_with('[')) && text.find('\0') == std::string_view::npos &&
         Json::accept(text);
}

class BuiltInSource final : public Source {
 public:
  BuiltInSource(std::vector<Slot> slots, const objective::ObjectiveOptions& objective)
      : slots_(std::move(slots)), length_(objective.rewards.length), max_tokens_(objective.max_tokens) {
    if (has(objective.rewards, Entry::Kind::kPattern)) pattern_.emplace(objective.rewards.pattern);
  }

  void score(std::span<PromptGroup* const> groups, const std::stop_token& ending) override {
    for (PromptGroup* group : groups) {
      for (size_t i = 0; i < group->completions.size() && !ending.stop_requested(); ++i) {
        for (const Slot& slot : slots_)
          group->set(slot, i, value(slot.entry.kind, group->prompt, group->completions[i]));
      }
    }
  }

 private:
  std::optional<double> value(Entry::Kind kind, const data::Prompt& prompt, const Completion& completion) {
    const std::string_view answer = answer_in(completion.text);
    if (kind == Entry::Kind::kJson) return is_json_document(answer);
    if (kind == Entry::Kind::kPattern) return matches(prompt, completion.text);
    if (kind == Entry::Kind::kLength)
      return static_cast<double>(-std::abs(std::ssize(completion.ids) - length_)) / static_cast<double>(max_tokens_);
    if (kind == Entry::Kind::kExactMatch) {
      const std::vector<std::string> accepted = answers_of(prompt);
      return accepted.empty() ? std::nullopt : std::optional(std::ranges::count(accepted, answer) > 0);
    }
    const std::vector<Number> wanted = numbers_of(prompt);
    if (wanted.empty()) return std::nullopt;
    const std::optional<Number> given = prompt.decimals == data::Decimals::kComma
                                            ? final_number(with_decimal_points(answer, /*is_certain=*/false))
                                            : final_number(answer);
    return given && std::ranges::any_of(wanted, [&](const Number& number) { return given->equals(number); });
  }

  // It is a text that does not match on which a pattern backtracks without end.
  bool matches(const data::Prompt& prompt, std::string_view text) {
    const std::optional<bool> found = pattern_ ? pattern_->is_in(text) : false;
    if (!found && !std::exchange(has_warned_, true)) {
      log::warn("{}: objective.reward_pattern backtracks too much on a completion; those count as not matching",
                prompt.place);
    }
    return found.value_or(false);
  }

  std::vector<Slot> slots_;
  int64_t length_;
  int64_t max_tokens_;
  std::optional<Pattern> pattern_;
  bool has_warned_ = false;
};

}  // namespace

std::string_view answer_in(std::string_view text) {
  constexpr std::string_view kEndOfReasoning = "</think>";
  const size_t end = text.rfind(kEndOfReasoning);
  return data::stripped(end == std::string_view::npos ? text : text.substr(end + kEndOfReasoning.size()));
}

std::vector<std::string> answers_of(const data::Prompt& prompt) {
  std::vector<std::string> answers;
  for (const std::string& text : prompt.accepted()) {
    if (const std::string_view answer = answer_in(text); !answer.empty()) answers.emplace_back(answer);
  }
  return answers;
}

std::vector<Number> numbers_of(const data::Prompt& prompt) {
  std::vector<Number> numbers;
  for (const std::string& answer : answers_of(prompt)) {
    const std::string read =
        prompt.decimals == data::Decimals::kPoint ? answer : with_decimal_points(answer, /*is_certain=*/true);
    if (prompt.decimals == data::Decimals::kUnknown && read != answer) continue;
    if (const std::optional<Number> number = expected_number(read)) numbers.push_back(*number);
  }
  return numbers;
}

Pattern::Pattern(const std::string& expression) {
  if (expression.empty())
    throw InputError("the reward 'pattern' needs a regular expression; set objective.reward_pattern");
  if (!data::is_utf8(expression)) throw InputError("objective.reward_pattern is not valid UTF-8; type it again");
  OnigEncoding encoding = ONIG_ENCODING_UTF8;
  onig_initialize(&encoding, 1);
  OnigRegex compiled = nullptr;
  OnigErrorInfo details{};
  const OnigUChar* begin = onig_bytes(expression);
  // Oniguruma's MULTILINE is Python's DOTALL.
  const int status = onig_new(&compiled, begin, begin + expression.size(), ONIG_OPTION_MULTILINE, encoding,
                              ONIG_SYNTAX_PYTHON, &details);
  if (status != ONIG_NORMAL) {
    std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> cause{};
    const int length = onig_error_code_to_str(cause.data(), status, &details);
    throw InputError("objective.reward_pattern is '{}', which is no regular expression: {}; correct it", expression,
                     std::string(cause.begin(), cause.begin() + length));
  }
  compiled_.reset(compiled, onig_free);
}

std::optional<bool> Pattern::is_in(std::string_view text) const {
  const std::unique_ptr<OnigMatchParam, void (*)(OnigMatchParam*)> limits(onig_new_match_param(),
                                                                          onig_free_match_param);
  onig_set_retry_limit_in_match_of_match_param(limits.get(), kMostBacktracks);
  onig_set_retry_limit_in_search_of_match_param(limits.get(), kMostBacktracks);
  onig_set_match_stack_limit_size_of_match_param(limits.get(), kDeepestBacktracking);
  const OnigUChar* begin = onig_bytes(text);
  const OnigUChar* end = begin + data::utf8_length(text);
  const int at =
      onig_search_with_param(compiled_.get(), begin, end, begin, end, nullptr, ONIG_OPTION_NONE, limits.get());
  return at >= 0 || at == ONIG_MISMATCH ? std::optional(at >= 0) : std::nullopt;
}

std::unique_ptr<Source> built_in_source(std::vector<Slot> slots, const objective::ObjectiveOptions& objective) {
  return std::make_unique<BuiltInSource>(std::move(slots), objective);
}

}  // namespace shardtune::reward
