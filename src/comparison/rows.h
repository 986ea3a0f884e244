#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/prompt.h"
#include "data/store/dataset.h"
#include "generate/completion_text.h"
#include "unit/packed_batch.h"

// The rows that both models are tried on, and what one of them made of those.
namespace shardtune::comparison {

// It decides the scores. A teacher's answers to prompts count as kAnswers.
enum class Kind : uint8_t { kAnswers, kText, kPairs, kVerdicts, kRewards, kClass, kClasses, kNumbers };

constexpr bool has_head(Kind kind) { return kind >= Kind::kClass; }

struct Row {
  int64_t index = 0;    // In its set.
  unit::Sample sample;  // What is scored. A prompt has no sequence.

  std::vector<int32_t> prompt_ids;  // What an answer is generated from.
  int64_t most_tokens = 0;          // In that answer.
  bool continues = false;           // The answer is the rest of the same text.

  std::string prompt;
  std::string expected;
  std::string rejected;
  std::optional<data::Prompt> asked;  // For the rewards.
};

struct Rows {
  Kind kind = Kind::kAnswers;
  std::vector<Row> all;
  std::vector<std::string> classes;  // Or the columns of several numbers.
  bool sums_log_probs = true;        // A pair's margin is not per token.
};

struct Attempt {
  std::vector<double> outputs;  // Each sequence's log-probability, or the head's outputs.
  std::string answer;
  std::vector<int32_t> ids;  // Of the answer, with its stop token.
  bool is_cut = false;
  std::optional<double> reward;
};
using Attempts = std::vector<Attempt>;  // One for each row.

// Up to `count` of the first `size` indices, in order: one at random from each equal stretch. They never change.
std::vector<int64_t> spread_indices(int64_t size, int64_t count);

struct RowLimits {
  std::optional<int64_t> rows;  // If empty, as many as take a few minutes on a CPU.
  int64_t answer_tokens = 0;
  int64_t context = 0;
};

// `set` must outlive the result. Without `text` there is no tokenizer, and so nothing to show or to generate.
Rows choose_rows(const data::Dataset& set, const generate::CompletionText* text, const RowLimits& limits);

// How many of the rows are also samples of `training`.
int64_t count_seen(const Rows& rows, const data::Dataset& set, const data::Dataset& training);

// What a head that knows only these labels would give for every row: each class's share, or the mean.
std::vector<double> constant_outputs(const data::Dataset& set);

}  // namespace shardtune::comparison
