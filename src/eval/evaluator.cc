#include "eval/evaluator.h"

#include <cmath>

#include "base/caller.h"
#include "base/progress.h"
#include "eval/answers.h"
#include "eval/metrics.h"

namespace shardtune::eval {
namespace {

// The other ranks follow rank 0 whenever `work` calls its argument, so that all can stop together while it waits.
void on_first_rank(comm::Group& group, const std::function<void()>& between_passes,
                   const std::function<void(const std::function<void()>& meanwhile)>& work) {
  if (group.rank() != 0) {
    while (group.gather(char{0}).front() == 1) between_passes();
    return;
  }
  work([&] {
    group.gather(char{1});
    between_passes();
  });
  group.gather(char{0});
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
  check_metrics(options_, set.task());
  if (set.is_labelled() || !wants_answers(options_)) return;
  format_.tokenizer();  // Throws now, and not after the loss, if there is none.
  text_.emplace(format_, model_folder);
  if (leads && wants(options_, "judge")) judge_.emplace(options_);
}

Report Evaluator::run(const Subject& subject, std::span<const unit::Sample> samples,
                      const std::function<void()>& between_passes) const {
  step::Evaluation evaluation;
  with_progress("validate", between_passes,
                [&](const auto& listener) { evaluation = subject.stepper.evaluate(samples, listener); });
  if (!std::isfinite(evaluation.totals.loss)) {
    throw RunError("the validation loss is not finite; check the weights for NaN or infinity, or lower optimizer.lr");
  }
  Report report = subject.group.rank() == 0 ? Report::of(set_, samples, evaluation, objective_, format_) : Report();
  if (text_) add_generated(subject, *text_, between_passes, report);
  if (!Caller::get().metrics().empty())
    on_first_rank(subject.group, between_passes, [&](const auto& meanwhile) { add_callers_scores(report, meanwhile); });
  return report;
}

void Evaluator::add_generated(const Subject& subject, const generate::CompletionText& text,
                              const std::function<void()>& between_passes, Report& report) const {
  generate::Generator generator(subject.config, subject.decoder, subject.kernels,
                                answer_room(set_, options_, subject.group.size()));
  const std::vector<Answer> answers = write_answers(set_, options_, text, generator, subject.group, between_passes);
  report.add_exact_match(answers);
  if (wants(options_, "bleu") || wants(options_, "sentence_bleu")) report.add_bleu(answers);
  if (!wants(options_, "judge")) return;
  on_first_rank(subject.group, between_passes, [&](const auto& meanwhile) {
    if (!judge_) return;
    Progress progress("judge", std::ssize(answers));
    report.add_judgement(judge_->judge(answers, [&](int64_t done) {
      meanwhile();
      if (done > 0) progress.update(done, fmt::format("{}/{} answers", done, answers.size()));
    }));
  });
}

std::string Evaluator::method_of(std::string_view metric) const {
  if (!is_of_answers(metric)) return "";
  const auto setting = [](const std::optional<int64_t>& number) { return number ? std::to_string(*number) : "auto"; };
  std::string method =
      fmt::format("eval.answers={} eval.max_tokens={}", std::min(options_.answers.value_or(set_.size()), set_.size()),
                  setting(options_.max_tokens));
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
