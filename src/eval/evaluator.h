#pragma once

#include <functional>
#include <optional>

#include "eval/report.h"
#include "generate/completion_text.h"

// Scores a model on validation samples: by its loss, by a head's predictions, or by the answers that it generates.
namespace shardtune::eval {

// One rank's part of the model that is scored.
struct Subject {
  const model::Config& config;
  model::Decoder& decoder;
  step::Stepper& stepper;
  ops::Kernels& kernels;
  comm::Group& group;
};

// Computes the metrics that a recipe asks for, on one set.
class Evaluator {
 public:
  // Throws InputError for settings that cannot work, so it is worth making before the weights are read. The stop tokens
  // are those of `model_folder`. Only one that `leads`, on rank 0, talks to the judge.
  Evaluator(const data::Dataset& set, recipe::EvalOptions options, const objective::ObjectiveOptions& objective,
            data::ChatFormat format, const fs::path& model_folder, bool leads = true);

  // `samples` are the set's. Every rank makes the same call, and calls `between_passes` equally often. Only the report
  // of rank 0 is whole. Throws RunError unless the loss is finite. A set of prompts is scored by the model's greedy
  // completions: under GRPO by the `rewards` that rank 0 has, which may throw reward::Failed, and otherwise by their
  // loss.
  Report run(const Subject& subject, std::span<const unit::Sample> samples, const std::function<void()>& between_passes,
             reward::Rewards* rewards = nullptr) const;

  // The settings that the metric's value depends on.
  std::string method_of(std::string_view metric) const;

 private:
  Report score_samples(const Subject& subject, std::span<const unit::Sample> samples,
                       const std::function<void()>& between_passes) const;
  Report score_prompts(const Subject& subject, const generate::CompletionText& text, reward::Rewards* rewards,
                       const std::function<void()>& between_passes) const;
  void add_text_metrics(std::span<const Answer> answers, comm::Group& group,
                        const std::function<void()>& between_passes, Report& report) const;

  const data::Dataset& set_;
  recipe::EvalOptions options_;
  objective::ObjectiveOptions objective_;
  data::ChatFormat format_;
  std::optional<generate::CompletionText> text_;  // If answers are wanted.
  std::optional<reward::Judge> judge_;
};

// Calls `work` with a listener that shows its passes as a bar, and calls `between_passes`.
void with_progress(const std::string& label, const std::function<void()>& between_passes,
                   const std::function<void(const step::Stepper::PassListener&)>& work);

}  // namespace shardtune::eval
