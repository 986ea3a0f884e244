#include "job/training_loop.h"

#include <chrono>

#include "base/json.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/quantity.h"
#include "job/result.h"
#include "job/run_folder.h"
#include "step/schedule.h"

namespace shardtune::job {
namespace {

// What a run shows and records as it goes.
class Reporter {
 public:
  Reporter(const fs::path& output, int64_t steps)
      : metrics_(output / RunFolder::kMetricsFile),
        evaluations_(output / RunFolder::kEvalFile),
        events_(output / RunFolder::kEventsFile),
        steps_(steps) {}

  void begin_steps() {
    progress_.emplace("train", steps_);
    last_line_ = Clock::now();
  }

  void stepped(int64_t step, const step::Totals& totals, double rate) {
    const Clock::time_point now = Clock::now();
    const double seconds = std::chrono::duration<double>(now - std::exchange(last_line_, now)).count();
    metrics_.add({{"step", step},
                  {"loss", totals.loss},
                  {"grad_norm", totals.grad_norm},
                  {"lr", rate},
                  {"samples", totals.samples},
                  {"tokens", totals.tokens},
                  {"trained_tokens", totals.trained_tokens},
                  {"seconds", seconds}});
    // The speed shown is that of the last ten steps or so.
    recent_tokens_ = 0.9 * recent_tokens_ + static_cast<double>(totals.tokens);
    recent_seconds_ = 0.9 * recent_seconds_ + seconds;
    if (!progress_) return;
    progress_->update(step, fmt::format("step {}/{}  loss {:.4f}  {} tokens/s", step, steps_, totals.loss,
                                        format_count(std::llround(recent_tokens_ / recent_seconds_))));
  }

  void validated(int64_t step, double loss) const {
    evaluations_.add({{"step", step}, {"loss", loss}});
    log::info("validation loss {:.4f} {}", loss, step == 0 ? "before training" : fmt::format("after step {}", step));
  }

  void saved(const fs::path& result) const {
    events_.add({{"event", "save"}, {"step", steps_}, {"path", result.filename().string()}});
  }

 private:
  using Clock = std::chrono::steady_clock;

  JsonLog metrics_;
  JsonLog evaluations_;
  JsonLog events_;
  int64_t steps_;
  std::optional<Progress> progress_;
  Clock::time_point last_line_;
  double recent_tokens_ = 0;
  double recent_seconds_ = 0;
};

}  // namespace

void run_training(const TrainingPlan& plan, const ModelFiles& files, const fs::path& output, const fs::path& result,
                  comm::Group& group) {
  const recipe::Recipe& recipe = plan.recipe;
  Engine engine(files, plan.engine, group);
  std::optional<Reporter> reporter;
  if (group.rank() == 0) reporter.emplace(output, plan.steps);
  const auto validate = [&](int64_t step) {
    if (!plan.data.validation) return;
    const double loss = engine.evaluate(*plan.data.validation).loss;
    if (reporter) reporter->validated(step, loss);
  };

  validate(0);
  if (reporter) reporter->begin_steps();
  const int64_t eval_every = recipe.train.eval_every.value_or(0);
  for (int64_t step = 1; step <= plan.steps; ++step) {
    const double rate = step::learning_rate(recipe.optimizer, step, plan.steps);
    const step::Totals totals = engine.stepper.compute(samples_at(plan.data.train, plan.order.samples(step)));
    engine.stepper.commit(totals, recipe.optimizer, step, rate);
    if (reporter) reporter->stepped(step, totals, rate);
    if (step == plan.steps || (eval_every > 0 && step % eval_every == 0)) validate(step);
  }

  save_result(plan, files.architecture, engine, group, result);
  if (reporter) reporter->saved(result);
}

}  // namespace shardtune::job
