#include "job/training_loop.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/json.h"
#include "checkpoint/saved_state.h"
#include "checkpoint/saver.h"
#include "job/result.h"
#include "job/run_log.h"
#include "job/run_profile.h"
#include "job/stop_request.h"
#include "step/schedule.h"

namespace shardtune::job {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kAutomaticInterval = std::chrono::minutes(10);

class TrainingLoop {
 public:
  TrainingLoop(const PreparedRun& run, comm::Group& group)
      : run_(run),
        inputs_(run.inputs),
        group_(group),
        engine_(run.files.architecture, run.layout.engine, group),
        log_(group.rank() == 0, run.output(), inputs_.steps),
        profile_(group),
        saver_(run.shelf, run.recipe.checkpoint.keep, run.fingerprint.to_json().dump(), engine_.store, *engine_.kernels,
               group),
        done_(run.first_step - 1),
        saved_(done_ == 0 || fs::exists(run.shelf.folder_of(done_)) ? done_ : 0) {}

  void run() {
    load();
    try {
      // The run before may have been stopped in the middle of this one.
      if (!anyone(log_.has_validated(done_))) validate_if_due();
      log_.begin_steps(done_);
      while (done_ < inputs_.steps) take_step();
    } catch (const Stopped&) {
      save_and_stop();
    }
    profile_.report(run_.output());
    save_now();
    check_last_update();
    save_result(run_, engine_, group_);
    if (run_.folder && group_.rank() == 0) run_.folder->finish(run_.fingerprint);
    log_.event("save", done_, run_.result());
    log_.finished(run_.layout.footprint, engine_.store.traffic());
  }

 private:
  void load() {
    if (done_ == 0) return engine_.load(run_.files.weights);
    const checkpoint::SavedState state(run_.resumed_from);
    engine_.load(run_.files.weights,
                 [&](const shard::StateRange& range, const ops::Matrix& values) { state.read(range, values); });
    log_.event("resume", done_, run_.resumed_from);
  }

  void take_step() {
    const int64_t step = done_ + 1;
    const step::OptimizerOptions& optimizer = run_.recipe.optimizer;
    const double rate = step::learning_rate(optimizer, step, inputs_.steps);
    profile_.begin_step();
    stop_if_asked();
    const step::Totals totals = engine_.stepper.compute(samples_of(step), [&](int64_t done, int64_t passes) {
      if (done < passes) stop_if_asked();
    });
    finish_checkpoint();
    engine_.stepper.commit(totals, optimizer, step, rate);
    profile_.end_step();
    done_ = step;
    log_.stepped(step, totals, rate);
    if (is_checkpoint_due()) start_checkpoint();
    validate_if_due();
  }

  std::vector<unit::Sample> samples_of(int64_t step) const {
    return samples_at(inputs_.data.train, inputs_.order.samples(step));
  }

  void validate_if_due() {
    const int64_t every = run_.recipe.train.eval_every.value_or(0);
    const bool due = done_ == 0 || done_ == inputs_.steps || (every > 0 && done_ % every == 0);
    if (!inputs_.data.validation || !due) return;
    log_.validated(done_, engine_.evaluate(*inputs_.data.validation, [&] { stop_if_asked(); }).loss);
  }

  // No step's loss has seen the weights that the last one left. A few tokens show whether they blew up: some from the
  // data, and some from all over the vocabulary, since an embedding that overflows a norm hides what comes after it.
  void check_last_update() {
    constexpr size_t kTokens = 16;
    const std::span<const int32_t> ids = inputs_.data.train[0].input_ids;
    const std::span<const int32_t> start = ids.first(std::min(ids.size(), kTokens));
    std::vector<int32_t> spread(start.size());
    for (size_t i = 0; i < spread.size(); ++i) {
      spread[i] = static_cast<int32_t>(i * run_.files.architecture.config.vocabulary / spread.size());
    }
    const std::vector<unit::Sample> probes = {{{start, start}}, {{spread, spread}}};
    if (std::isfinite(engine_.stepper.evaluate(probes).loss)) return;
    throw RunError(
        "the loss is not finite after the last step, so no result was saved; lower optimizer.lr, and choose a new "
        "output");
  }

  bool anyone(bool mine) { return std::ranges::count(group_.gather(char{mine}), 1) > 0; }

  void stop_if_asked() {
    if (anyone(stop_requested())) throw Stopped("");
  }

  [[noreturn]] void save_and_stop() {
    save_now();
    log_.event("stop", done_);
    profile_.report(run_.output());
    // A rank that left earlier would have the launcher kill rank 0 while it publishes.
    group_.broadcast("saved");
    const char* const next = !saves() ? "checkpoint.every is 0, so nothing was saved"
                             : run_.recipe.checkpoint.resume == "none"
                                 ? "the same command without checkpoint.resume continues the run"
                                 : "the same command continues the run";
    throw Stopped("stopped by a signal after step {} of {}; {}", done_, inputs_.steps, next);
  }

  void save_now() {
    finish_checkpoint();
    // Every rank takes the word of rank 0, which alone is sure to see the output folder.
    if (saves() && anyone(group_.rank() == 0 && saved_ < done_)) start_checkpoint();
    finish_checkpoint();
  }

  bool saves() const { return run_.recipe.checkpoint.every != 0; }

  bool is_checkpoint_due() {
    if (!saves() || done_ == inputs_.steps) return saves();
    if (const std::optional<int64_t>& every = run_.recipe.checkpoint.every) return done_ % *every == 0;
    return anyone(Clock::now() - last_save_ >= kAutomaticInterval);
  }

  void start_checkpoint() {
    saver_.start(done_);
    saved_ = done_;
    last_save_ = Clock::now();
    log_.sync();
  }

  void finish_checkpoint() {
    if (const std::optional<int64_t> step = saver_.finish()) log_.event("save", *step, run_.shelf.folder_of(*step));
  }

  const PreparedRun& run_;
  const TrainingInputs& inputs_;
  comm::Group& group_;
  Engine engine_;
  RunLog log_;
  RunProfile profile_;
  checkpoint::Saver saver_;
  int64_t done_;   // The last step that was committed,
  int64_t saved_;  // and the last that is, or is being, saved.
  Clock::time_point last_save_ = Clock::now();
};

}  // namespace

void run_training(const PreparedRun& run, comm::Group& group) { TrainingLoop(run, group).run(); }

}  // namespace shardtune::job
