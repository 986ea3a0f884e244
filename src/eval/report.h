#pragma once

#include <span>
#include <string>

#include "base/json.h"
#include "data/encode/chat_format.h"
#include "data/store/dataset.h"
#include "reward/judge.h"
#include "reward/rewards.h"
#include "step/stepper.h"

namespace shardtune::eval {

using reward::Answer;

// A model's metrics on a set, and what it predicted.
struct Report {
  // The loss, and whatever else follows from the same pass.
  static Report of(const data::Dataset& set, std::span<const unit::Sample> samples, const step::Evaluation& evaluation,
                   const objective::ObjectiveOptions& objective, const data::ChatFormat& format);

  // For the first samples. Exact match and BLEU leave out those that accept nothing.
  void add_answers(std::span<const Answer> answers);
  void add_exact_match(std::span<const Answer> answers);
  void add_bleu(std::span<const Answer> answers);
  void add_judgement(const reward::Judgement& judgement);
  // Each group is the one completion of the sample with its id.
  void add_rewards(const reward::Scores& rewards, std::span<const std::string> names);

  // The `prompt`, `expected` and `answer` of each sample that has an answer, be that a text, a class or a number.
  Json answers() const;
  // `value` is a number, or one for each of those samples. Null stands for one that is unknown, and is left out.
  void add_score(const std::string& name, const Json& value);

  // One JSON object a line, written whole or not at all.
  void save_predictions(const fs::path& file) const;

  // As in "loss 1.2345, accuracy 0.75".
  std::string summary() const;

  Json scores = Json::object();
  Json predictions = Json::array();  // An object for each sample that has any.
  int64_t trained_tokens = 0;
  int64_t compared_answers = 0;  // By exact match.
  std::string judge_failure;     // Why the judge that was asked gave no score.
};

}  // namespace shardtune::eval
