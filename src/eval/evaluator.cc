#include "eval/evaluator.h"

#include <fmt/ranges.h>

#include <cmath>

#include "base/caller.h"
#include "base/log.h"
#include "base/progress.h"
#include "eval/answers.h"
#include "eval/metrics.h"
#include "eval/prompt_answers.h"
#include "reward/settings.h"
#include "unit/owned_sequence.h"

namespace shardtune::eval {
namespace {

using reward::on_first_rank;

step::Evaluation measure_loss(step::Stepper& stepper, std::span<const unit::Sample> samples,
                              const std::function<void()>& between_passes) {
  step::Evaluation evaluation;
  with_progress("validate", between_passes,
                [&](const auto& listener) { evaluation = stepper.evaluate(samples, listener); });
  if (std::isfinite(evaluation.totals.loss)) return evaluation;
  throw RunError("the validation loss is not finite; check the weights for NaN or infinity, or lower optimizer.lr");
}

step::Totals loss_of_completions(step::Stepper& stepper, std::span<const generate::Request> requests,
                                 std::span<const reward::Completion> completions,
                                 const std::function<void()>& between_passes) {
  std::vector<unit::OwnedSequence> texts(requests.size());
  std::vector<unit::Sample> samples(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    texts[i] = unit::OwnedSequence::of(requests[i].prompt, completions[i].ids);
    samples[i] = {texts[i].view()};
  }
  return measure_loss(stepper, samples, between_passes).totals;
}

void check_expected(const data::Dataset& prompts, const recipe::EvalOptions& options) {
  const int64_t completed = std::min(options.answers.value_or(prompts.size()), prompts.size());
  for (const char* metric : {"exact_match", "bleu", "sentence_bleu"}) {
    if (!wants(options, metric)) continue;
    for (int64_t i = 0; i < completed; ++i) {
      if (!prompts.prompt(i).expected.empty()) return;
    }
    throw InputError(
        "{} has no answer for the metric '{}' to compare with, nor has any other prompt that is scored; name the "
        "answers' column with data.answer{}, or choose another metric",
        prompts.prompt(0).place, metric, completed < prompts.size() ? ", raise eval.answers" : "");
  }
}

void add_callers_scores(Report& report, const std::function<void()>& meanwhile) {
  const std::optional<Json> reply = Caller::get().ask({{"kind", "score"}, {"samples", report.answers()}}, [&] {
    meanwhile();
    return true;
  });
  // A caller that has left stops the run, which then repeats this validation when it is resumed.
  if (!reply) return meanwhile();
  for (const Caller::Metric& metric : Caller::get().metrics())
    report.add_score(metric.name, reply->at("scores").at(metric.name));
}

}  // namespace

Evaluator::Evaluator(const data::Dataset& set, recipe::EvalOptions options,
                     const objective::ObjectiveOptions& objective, data::ChatFormat format,
                     const fs::path& model_folder, bool leads)
    : set_(set), options_(std::move(options)), objective_(objective), format_(std::move(format)) {
  check_metrics(options_, set.task(), objective);
  if (set.task() == data::Task::kPrompts) check_expected(set, options_);
  if (set.is_labelled() || (set.task() != data::Task::kPrompts && !wants_answers(options_))) return;
  format_.tokenizer();  // Throws now, and not after the loss, if there is none.
  text_.emplace(format_, model_folder);
  if (leads && wants(options_, "judge")) judge_.emplace(options_);
}

Report Evaluator::run(const Subject& subject, std::span<const unit::Sample> samples,
                      const std::function<void()>& between_passes, reward::Rewards* rewards) const {
  Report report = set_.task() == data::Task::kPrompts && text_ ? score_prompts(subject, *text_, rewards, between_passes)
                                                               : score_samples(subject, samples, between_passes);
  if (!Caller::get().metrics().empty())
    on_first_rank(subject.group, between_passes, [&](const auto& meanwhile) { add_callers_scores(report, meanwhile); });
  return report;
}

Report Evaluator::score_samples(const Subject& subject, std::span<const unit::Sample> samples,
                                const std::function<void()>& between_passes) const {
  step::Evaluation evaluation = measure_loss(subject.stepper, samples, between_passes);
  // The loss is the one that is trained, but the perplexity is the student's own.
  if (subject.decoder.has_teacher())
    subject.decoder.without_teacher(
        [&] { evaluation.scores = measure_loss(subject.stepper, samples, between_passes).scores; });
  Report report = subject.group.rank() == 0 ? Report::of(set_, samples, evaluation, objective_, format_) : Report();
  if (!text_) return report;
  generate::Generator generator(subject.config, subject.decoder, subject.kernels,
                                answer_room(set_, options_, subject.group.size()));
  const std::vector<Answer> answers = write_answers(set_, options_, *text_, generator, subject.group, between_passes);
  report.add_answers(answers);
  report.add_exact_match(answers);
  add_text_metrics(answers, subject.group, between_passes, report);
  return report;
}

Report Evaluator::score_prompts(const Subject& subject, const generate::CompletionText& text, reward::Rewards* rewards,
                                const std::function<void()>& between_passes) const {
  const std::vector<generate::Request> requests =
      prompt_requests(set_, options_, objective_, subject.config.max_positions);
  std::vector<reward::Completion> completions;
  {
    generate::Generator generator(subject.config, subject.decoder, subject.kernels,
                                  prompt_room(set_, options_, objective_, subject.group.size()));
    completions = complete_prompts(set_, requests, text, generator, subject.group, rewards, between_passes);
  }
  Report report;
  std::vector<Answer> answers;
  for (const reward::Completion& completion : completions) {
    answers.push_back(Answer::to(set_.prompt(std::ssize(answers)), completion.text));
    report.trained_tokens += std::ssize(completion.ids);
  }
  report.add_answers(answers);
  if (objective_.name == objective::Loss::kGrpo) {
    on_first_rank(subject.group, between_passes, [&](const auto& meanwhile) {
      expect(rewards != nullptr, "the rewards of a GRPO run on rank 0");
      report.add_rewards(rewards->collect(meanwhile), rewards->names());
      // Not an error, as a reward may decline what an untrained model writes.
      if (report.scores.contains("reward")) return;
      log::warn(
          "every completion of this validation was declined by {}, so it has no reward; have one score such rows as {}",
          fmt::join(rewards->names(), " and "), set_.prompt(0).place);
    });
  } else {
    report.scores["loss"] = loss_of_completions(subject.stepper, requests, completions, between_passes).loss;
  }
  if (wants(options_, "exact_match")) report.add_exact_match(answers);
  add_text_metrics(answers, subject.group, between_passes, report);
  return report;
}

void Evaluator::add_text_metrics(std::span<const Answer> answers, comm::Group& group,
                                 const std::function<void()>& between_passes, Report& report) const {
  if (wants(options_, "bleu") || wants(options_, "sentence_bleu")) report.add_bleu(answers);
  if (!wants(options_, "judge")) return;
  on_first_rank(group, between_passes, [&](const auto& meanwhile) {
    if (!judge_) return;
    Progress progress("judge", std::ssize(answers));
    report.add_judgement(judge_->judge(answers, [&](int64_t done) {
      meanwhile();
      if (done > 0) progress.update(done, fmt::format("{}/{} answers", done, answers.size()));
    }));
  });
}

std::string Evaluator::method_of(std::string_view metric) const {
  if (!is_of_answers(metric) && set_.task() != data::Task::kPrompts) return "";
  const auto setting = [](const std::optional<int64_t>& number) { return number ? std::to_string(*number) : "auto"; };
  std::string method =
      fmt::format("eval.answers={} eval.max_tokens={}", std::min(options_.answers.value_or(set_.size()), set_.size()),
                  setting(options_.max_tokens));
  if (metric.starts_with("reward") && reward::has(objective_.rewards, reward::Entry::Kind::kJudge))
    method += fmt::format(" eval.judge_model={} eval.judge_prompt={}", options_.judge_model, options_.judge_prompt);
  if (metric == "judge" && judge_)
    method += fmt::format(" eval.judge_model={}\n{}", options_.judge_model, judge_->prompt());
  if (is_of_caller(metric)) method += fmt::format(" greater_is_better={}", is_greater_better(metric));
  return method;
}

void with_progress(const std::string& label, const std::function<void()>& between_passes,
                   const std::function<void(const step::Stepper::PassListener&)>& work) {
  std::optional<Progress> progress;
  work([&](int64_t done, int64_t passes) {
    if (done == passes) return;
    between_passes();
    if (!progress) progress.emplace(label, passes, done);
    progress->update(done, fmt::format("{}%", 100 * done / passes));
  });
}

}  // namespace shardtune::eval
