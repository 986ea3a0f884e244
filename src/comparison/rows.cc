#include "comparison/rows.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/random.h"
#include "data/text_tools.h"
#include "eval/answers.h"
#include "plan/engine.h"
#include "reward/judge.h"

namespace shardtune::comparison {
namespace {

constexpr int64_t kFewestChosenRows = 16;
constexpr int64_t kMostChosenRows = 200;
constexpr int64_t kTokenBudget = 32'768;  // For each model.
constexpr int64_t kTextPromptTokens = 96;
constexpr int64_t kContinuedTokens = 48;

// Room for an answer that is twice as long as expected, and for a preamble.
int64_t room_for_answer(int64_t expected) { return 2 * expected + 32; }

Kind kind_of(const data::Dataset& set) {
  using data::Task;
  switch (set.task()) {
    case Task::kPreference:
      return Kind::kPairs;
    case Task::kUnpaired:
      return Kind::kVerdicts;
    case Task::kPrompts:
      return Kind::kRewards;
    case Task::kClass:
      return Kind::kClass;
    case Task::kClasses:
      return Kind::kClasses;
    case Task::kNumber:
      return Kind::kNumbers;
    default:
      return set.trained_tokens() + set.size() >= set.tokens() ? Kind::kText : Kind::kAnswers;
  }
}

int64_t affordable_rows(const data::Dataset& set, Kind kind, int64_t answer_tokens) {
  const int64_t expected = set.trained_tokens() / (set.size() * set.sequences_per_sample());
  int64_t written = std::min(kind == Kind::kText ? kContinuedTokens : room_for_answer(expected), answer_tokens);
  if (kind == Kind::kRewards) written = answer_tokens;
  if (has_head(kind)) written = 0;
  return std::clamp(kTokenBudget / (set.tokens() / set.size() + written), kFewestChosenRows, kMostChosenRows);
}

std::string answer_in(std::span<const int32_t> ids, std::span<const int32_t> context,
                      const generate::CompletionText& text) {
  const auto stop = std::ranges::find_first_of(ids, text.stop_tokens());
  return std::string(data::trimmed(text.decode({ids.begin(), stop}, context).text));
}

void add_question(Row& row, const data::Dataset& set, const generate::CompletionText& text, int64_t answer_tokens) {
  const data::Sample sample = set[row.index];
  auto [begin, end] = eval::last_answer(sample);
  // Where every token is trained there is no prompt, so the model goes on from part of the text.
  row.continues = sample.trained_tokens() + 1 >= sample.size();
  if (row.continues) {
    begin = std::clamp<int64_t>(sample.size() / 2, 1, kTextPromptTokens);
    end = std::min(sample.size(), begin + kContinuedTokens);
  }
  row.prompt_ids.assign(sample.input_ids.begin(), sample.input_ids.begin() + begin);
  row.most_tokens = std::min(row.continues ? kContinuedTokens : room_for_answer(end - begin), answer_tokens);
  row.prompt = data::trimmed(text.format().tokenizer().decode(row.prompt_ids, /*skip_special=*/true));
  const auto context = row.continues ? sample.input_ids.first(begin) : std::span<const int32_t>();
  row.expected = answer_in(sample.labels.subspan(begin, end - begin), context, text);
  if (set.task() != data::Task::kPreference) return;
  const data::Sample other = set.sequence(row.index, 1);
  const auto [first, last] = eval::last_answer(other);
  row.rejected = answer_in(other.labels.subspan(first, last - first), {}, text);
}

void add_prompt(Row& row, const data::Dataset& set, int64_t answer_tokens) {
  const std::span<const int32_t> ids = set[row.index].input_ids;
  const data::Prompt& asked = row.asked.emplace(set.prompt(row.index));
  const reward::Answer shown = reward::Answer::to(asked, "");
  row.prompt_ids.assign(ids.begin(), ids.end());
  row.most_tokens = answer_tokens;
  row.continues = asked.continues;
  row.prompt = shown.prompt;
  row.expected = shown.expected;
}

size_t hash_of(std::span<const int32_t> ids) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(ids.data()), ids.size_bytes()});
}

}  // namespace

std::vector<int64_t> spread_indices(int64_t size, int64_t count) {
  const RandomStream random = RandomStream(0).at("report");
  std::vector<int64_t> indices(std::min(size, count));
  for (int64_t i = 0; i < std::ssize(indices); ++i) {
    const int64_t first = i * size / std::ssize(indices);
    const int64_t width = (i + 1) * size / std::ssize(indices) - first;
    indices[i] = first + static_cast<int64_t>(random.bits(i) % width);
  }
  return indices;
}

Rows choose_rows(const data::Dataset& set, const generate::CompletionText* text, const RowLimits& limits) {
  Rows rows{.kind = kind_of(set), .classes = set.classes()};
  const int64_t count = limits.rows.value_or(affordable_rows(set, rows.kind, limits.answer_tokens));
  for (const int64_t index : spread_indices(set.size(), count)) {
    Row& row = rows.all.emplace_back(Row{.index = index});
    if (rows.kind == Kind::kRewards) {
      add_prompt(row, set, limits.answer_tokens);
    } else {
      row.sample = planning::sample_at(set, index);
      if (text == nullptr) continue;
      if (has_head(rows.kind))
        row.prompt = data::trimmed(text->format().tokenizer().decode(set[index].input_ids, /*skip_special=*/true));
      else
        add_question(row, set, *text, limits.answer_tokens);
    }
    row.most_tokens = std::clamp<int64_t>(limits.context - std::ssize(row.prompt_ids), 0, row.most_tokens);
  }
  return rows;
}

int64_t count_seen(const Rows& rows, const data::Dataset& set, const data::Dataset& training) {
  std::map<size_t, int64_t> unseen;
  for (const Row& row : rows.all) ++unseen[hash_of(set[row.index].input_ids)];
  int64_t seen = 0;
  for (int64_t i = 0; i < training.size(); ++i) {
    if (const auto found = unseen.extract(hash_of(training[i].input_ids))) seen += found.mapped();
  }
  return seen;
}

std::vector<double> constant_outputs(const data::Dataset& set) {
  const bool is_one_class = set.task() == data::Task::kClass;
  std::vector<double> outputs(is_one_class ? std::ssize(set.classes()) : set.targets_per_sample());
  for (int64_t i = 0; i < set.size(); ++i) {
    const std::vector<float> targets = set.targets(i);
    if (is_one_class) outputs[static_cast<size_t>(targets.front())] += 1;
    for (size_t k = 0; !is_one_class && k < outputs.size(); ++k) outputs[k] += targets[k];
  }
  // Half a row more for each class keeps the loss finite on one that the set lacks.
  const auto size = static_cast<double>(set.size());
  for (double& sum : outputs) {
    if (set.task() == data::Task::kNumber)
      sum /= size;
    else
      sum = std::log((sum + 0.5) / (is_one_class ? 1 : size - sum + 0.5));
  }
  return outputs;
}

}  // namespace shardtune::comparison
