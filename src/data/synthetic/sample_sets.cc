#include "data/synthetic/sample_sets.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <set>

#include "data/synthetic/rows.h"

namespace shardtune::data {
namespace {

std::string csv_line(const Cells& cells) {
  std::string line;
  for (const std::string& cell : cells) {
    const bool is_plain = cell.find_first_of(",\"\n") == std::string::npos;
    line += (is_plain ? cell : '"' + absl::StrReplaceAll(cell, {{"\"", "\"\""}}) + '"') + ',';
  }
  line.back() = '\n';
  return line;
}

using SampleSettings = decltype(SampleSet::settings);

SampleSettings with_lora(SampleSettings own) {
  own.insert(own.end(), {{"data.validation", "0.1"}, {"lora.rank", "16"}});
  return own;
}

std::vector<SampleSet> make_sample_sets() {
  const SampleSettings answers = with_lora(
      {{"train.steps", "30"}, {"train.batch", "8"}, {"optimizer.lr", "1e-3"}, {"optimizer.warmup_ratio", "0.1"}});
  const auto head = [&](const char* objective, const char* label) {
    SampleSettings settings = answers;
    settings.insert(settings.end(), {{"objective.name", objective}, {"data.prompt", "text"}, {"data.label", label}});
    return settings;
  };
  return {
      {.name = "orders",
       .title = "Café orders",
       .description = "Synthetic orders at a café. The model learns to turn each into a short slip for the counter.",
       .task = "answers",
       .rows = 300,
       .settings = answers,
       .columns = {"question", "answer"},
       .make_row = order_and_slip},
      {.name = "replies",
       .title = "Better replies",
       .description =
           "Synthetic orders with two replies each. The model learns to prefer the one that is right and polite.",
       .task = "preferences",
       .rows = 300,
       .settings = with_lora({{"objective.name", "dpo"},
                              {"train.steps", "30"},
                              {"train.batch", "8"},
                              {"optimizer.lr", "2e-4"},
                              {"optimizer.warmup_ratio", "0.1"}}),
       .columns = {"prompt", "chosen", "rejected"},
       .make_row = order_and_replies},
      {.name = "sums",
       .title = "Sums",
       .description = "Synthetic sums. The model tries each several times, and is rewarded for the right number.",
       .task = "rewards",
       .rows = 720,
       .settings = with_lora({{"objective.name", "grpo"},
                              {"objective.reward", "number"},
                              {"objective.max_tokens", "16"},
                              {"train.batch", "4"},
                              {"train.steps", "24"}}),
       .columns = {"question", "answer"},
       .make_row = sum_and_result},
      {.name = "messages",
       .title = "Messages to a shop",
       .description = "Synthetic messages. The model learns to sort them into account, billing, delivery and returns.",
       .task = "classify",
       .rows = 400,
       .settings = head("classification", "label"),
       .columns = {"text", "label"},
       .make_row = message_and_topic},
      {.name = "reviews",
       .title = "Hotel reviews",
       .description = "Synthetic reviews of a hotel. The model learns to predict their score, from 1 to 5.",
       .task = "number",
       .rows = 600,
       .settings = head("regression", "score"),
       .columns = {"text", "score"},
       .make_row = review_and_score},
      {.name = "sql",
       .title = "Questions to SQL",
       .description = "Synthetic questions about four tables. The model learns to answer each with a database query.",
       .task = "answers",
       .rows = 432,
       .settings = answers,
       .columns = {"question", "answer"},
       .make_row = question_and_sql},
  };
}

}  // namespace

std::string SampleSet::csv() const {
  std::string text = csv_line(columns);
  std::set<std::string> prompts;
  for (Dice dice; std::ssize(prompts) < rows;) {
    const Cells cells = make_row(dice, std::ssize(prompts));
    if (prompts.insert(cells.front()).second) text += csv_line(cells);
  }
  return text;
}

std::span<const SampleSet> sample_sets() {
  static const std::vector<SampleSet> sets = make_sample_sets();
  return sets;
}

const SampleSet* find_sample_set(std::string_view name) {
  const auto found = std::ranges::find(sample_sets(), name, &SampleSet::name);
  return found == sample_sets().end() ? nullptr : &*found;
}

}  // namespace shardtune::data
