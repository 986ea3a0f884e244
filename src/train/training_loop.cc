#include "train/training_loop.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "base/caller.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/wrap.h"
#include "checkpoint/saved_state.h"
#include "checkpoint/saver.h"
#include "launch/regroup.h"
#include "optim/schedule.h"
#include "quorum/replica.h"
#include "run/run_log.h"
#include "run/run_profile.h"
#include "run/usage_log.h"
#include "train/log_details.h"
#include "train/output_watch.h"
#include "train/replica_settings.h"
#include "train/result_saving.h"
#include "train/result_scoring.h"
#include "train/run_ending.h"
#include "train/sample_supply.h"
#include "train/sampling_rounds.h"
#include "train/shadow_options.h"
#include "train/validation.h"

namespace shardtune::training {
namespace {

using Clock = std::chrono::steady_clock;
using Phase = quorum::FaultInjector::Phase;
constexpr auto kAutomaticInterval = std::chrono::minutes(10);

planning::EngineOptions with_room_for_carried(const PreparedRun& run) {
  planning::EngineOptions options = run.plan.engine;
  options.store.carried_floats = SampleSupply::carried_floats(run) + SamplingRounds::carried_floats(run);
  return options;
}

bool streams_frozen_weights(const PreparedRun& run) {
  const model::Architecture& model = run.files.architecture;
  return run.plan.engine.store.offload == shard::Offload::kDisk &&
         (run.plan.second || model.trained_parameter_count() < model.parameter_count());
}

class TrainingLoop final : public quorum::Host {
 public:
  TrainingLoop(const PreparedRun& run, comm::Group& group, OutputWatch& output, run::RunLog& log,
               reward::Rewards* rewards)
      : run_(run),
        plan_(run.plan),
        group_(group),
        output_(output),
        log_(log),
        rewards_(rewards),
        faults_(group.rank()),
        engine_(run.files.architecture, with_room_for_carried(run), group, planning::Engine::kReal,
                objective::make_objective(run.plan.objective, run.plan.tuning.head_outputs)),
        supply_(run, engine_, group, [this] { stop_if_asked(); }),
        profile_(group),
        saver_(run.checkpoints, run.plan.checkpoint.keep, run.fingerprint.to_json().dump(), engine_.store,
               *engine_.kernels, group),
        newest_{run.saved_step, run.shadows.recovery && run.saved_step > 0 ? run.checkpoints.folder_of(run.saved_step)
                                                                           : run.resumed_from} {
    if (run_.data.validation) validation_.emplace(run, *run_.data.validation, group, output, rewards);
    if (plan_.objective.samples())
      rounds_ = std::make_unique<SamplingRounds>(run, engine_, group, rewards, [this] { stop_if_asked(); });
  }

  Trained run(const launch::Launch& launch, const std::optional<shadow::ShadowOptions>& shadows,
              comm::WatchedGroup* watched) {
    try {
      begin(launch, shadows, watched);
      return train();
    } catch (const comm::PeerLost&) {
      if (shadow_) shadow_->hand_over();
      throw;
    } catch (const launch::Stopped&) {
      if (shadow_) shadow_->hand_over();
      throw;
    }
  }

 private:
  // Loads the state, and gives the keepers what they lack of it.
  void begin(const launch::Launch& launch, const std::optional<shadow::ShadowOptions>& shadows,
             comm::WatchedGroup* watched) {
    const Clock::time_point start = Clock::now();
    const std::optional<shadow::Recovery>& recovery = run_.shadows.recovery;
    if (shadows) {
      shadow_ = std::make_unique<shadow::Shadow>(*shadows, recovery, engine_.store, *engine_.kernels, group_, watched);
      if (shadow_->spans_hosts()) launch::ask_time_to_hand_over();
    }
    faults_.wipe_with([this] {
      if (shadow_) shadow_->kill_own_keeper();
    });
    faults_.reach(Phase::kLoad, run_.first_step - 1);
    load(/*from_shadows=*/recovery.has_value());
    if (!launch.restart_cause.empty() || recovery)
      log_.event_with("restart", done_,
                      describe_restart(run_, launch.restart_cause, group_.size(), Clock::now() - start));
    if (!recovery) log_resume();
    if (shadow_ && plan_.shadow == planning::Shadow::kNone) std::exchange(shadow_, nullptr)->dismiss();
    if (shadow_) shadow_->seed(done_);
    if (!plan_.fault_tolerance.is_replica()) listen_for_gradients();
  }

  // The ranks before may have been lost between a commit and its line, or its checkpoint.
  void complete_step(const shadow::Commit& commit) {
    if (run_.logged_step < done_ && !commit.line.empty()) log_step(Json::parse(commit.line), /*is_late=*/true);
    // Each start counts the automatic interval anew, so restarts could otherwise put off every checkpoint.
    if (newest_.step < done_ && (!plan_.checkpoint.every || is_checkpoint_due(newest_.step))) start_checkpoint();
  }

  void listen_for_gradients() {
    if (!shadow_ && !faults_.is_in_use()) return;
    const shard::GradientListener send = shadow_ ? shadow_->gradient_listener() : nullptr;
    engine_.store.on_gradient_complete([this, send](size_t shard, const ops::Mark& mark) {
      if (send) send(shard, mark);
      faults_.reach(Phase::kBackward, done_ + 1);
    });
  }

  Trained train() {
    try {
      if (const std::optional<shadow::Recovery>& recovery = run_.shadows.recovery) complete_step(recovery->commit);
      // The run before may have been stopped in the middle of this one.
      validate_unless_done();
      take_steps();
      if (done_ == steps_) validate_unless_done();
      // Or the steps since the last validation could not be in the result.
      if (is_ended_by_caller_ && !plan_.eval.best_metric().empty()) validate();
      save_now();
      check_last_update(run_, engine_);
      heed_files(/*asks=*/false);
      profile_.report(output_.path());
      return finish();
    } catch (const OutputLost&) {
      throw;
    } catch (const BaseOverwritten& error) {
      throw launch::Stopped("{}",
                            save_for_stop(fmt::format("{}; stopped", error.what()), "with the original restored, "));
    } catch (const launch::Interrupted&) {
      throw launch::Interrupted("{}", save_for_stop("stopped by a signal"));
    } catch (const reward::Failed& error) {
      throw launch::Stopped("{}", save_for_stop(fmt::format("{}; stopped", error.what())));
    } catch (const quorum::GaveUp& error) {
      throw launch::Stopped("{}", save_for_stop(fmt::format("{}; stopped", error.what())));
    }
  }

  // The step loop. A replica's attempt is `step_alone` with a reduction and a vote among the replicas before the
  // update. It commits no step if one of them is lost, and several with LocalSGD or DiLoCo.
  void take_steps() {
    log_.begin_steps(done_);
    if (plan_.fault_tolerance.is_replica()) join_quorum();
    while (replica_ ? !replica_->has_finished() : done_ < steps_ && !is_cut_short()) {
      profile_.begin_step();
      stop_if_asked();
      if (host_waits_ && (has_shadows() || saves() || replica_)) regroup();
      std::vector<Json> lines = replica_ ? attempt(*replica_) : std::vector(1, step_alone(done_ + 1));
      if (lines.empty()) continue;
      profile_.end_step();
      const int64_t before = done_;
      for (Json& line : lines) log_step(std::move(line));
      if (is_checkpoint_due(before)) start_checkpoint();
      if (done_ < steps_ && has_passed(plan_.length.eval_every, before)) validate();
    }
    if (replica_) leave_quorum();
  }

  bool is_cut_short() const { return is_out_of_patience_ || is_ended_by_caller_; }

  // All ranks wait for the caller, so that the run ends or stops after this very step.
  void heed_caller(const char* kind, const Json& line) {
    if (!Caller::get().watches()) return;
    if (anyone(group_.rank() == 0 && show_to_caller(kind, line))) is_ended_by_caller_ = true;
    stop_if_asked();
  }

  // Returns the step's line, like the next for each step that it commits.
  Json step_alone(int64_t step) {
    if (begins_round(step)) accept(step, std::array{sample(step, quorum::Share::whole())});
    faults_.reach(Phase::kForward, step);
    // The forward and backward passes, and the reduction of the gradients over the ranks.
    const step::Totals totals = engine_.stepper.compute(samples_of(step), [&](int64_t done, int64_t passes) {
      if (done < passes) return stop_if_asked();
      if (shadow_) shadow_->finish_gradient();
    });
    finish_checkpoint();  // It reads the state that the update is about to change.
    if (streams_) heed_files(/*asks=*/false);
    Json line = line_for(step, totals, {.figures = engine_.stepper.figures()}, /*is_last=*/true);
    if (shadow_) shadow_->await_other_gradients();
    faults_.reach(Phase::kCommit, step);
    // Clips, and updates.
    const auto update = [&] { engine_.stepper.commit(totals, plan_.optimizer, step, rate_of(step)); };
    if (shadow_) {
      shadow_->commit(optim::Update::of(plan_.optimizer, step, rate_of(step), totals.grad_norm), line.dump(), update);
    } else {
      update();
    }
    faults_.reach(Phase::kUpdate, step);
    return line;
  }

  std::vector<Json> attempt(quorum::Replica& replica) {
    const quorum::Commit commit = replica.attempt();
    std::vector<Json> lines;
    lines.reserve(commit.steps.size());
    if (!commit.steps.empty()) lineage_ = commit.lineage;
    for (const step::Totals& totals : commit.steps)
      lines.push_back(line_for(done_ + std::ssize(lines) + 1, totals, commit, &totals == &commit.steps.back()));
    return lines;
  }

  // All of the step's line that is known before its update. It also writes the step's completions.
  Json line_for(int64_t step, const step::Totals& totals, const quorum::Commit& commit, bool is_last) {
    Json line = log_.line_for(step, totals, rate_of(step));
    if (replica_) line.update({{"replicas", commit.replicas}, {"attempts", commit.attempts}});
    if (is_last) add_figures_of_work(engine_.stepper, line);
    if (plan_.arithmetic.exact) line["weights_hash"] = "";
    if (rounds_) report_round(*rounds_, step, line);
    if (commit.figures) add_figures_of_objective(plan_.objective, *commit.figures, line);
    return line;
  }

  void log_step(Json line, bool is_late = false) {
    has_moved_on_ = true;
    done_ = line.at("step");
    if (plan_.arithmetic.exact) line["weights_hash"] = weights_hash();
    usage_.stepped(done_, output_.has_moved() ? fs::path() : output_.path());
    heed_caller("step", log_.stepped(std::move(line), is_late));
  }

  std::string weights_hash() { return fmt::format("{:016x}", engine_.store.weights_hash()); }

  void report_round(SamplingRounds& rounds, int64_t step, Json& details) const {
    details.update(rounds.figures(step));
    if (group_.rank() != 0) return;
    log_.sampled(step, rounds.completions_to_show(step));
    rounds.warn_if_nothing_is_learnt(step);
  }

  void join_quorum() {
    const quorum::Trainee trainee{engine_.stepper, engine_.store, *engine_.kernels, plan_.optimizer,
                                  plan_.engine.store.reduce_type};
    replica_.emplace(replica_options(run_, engine_.store), trainee, group_, *this, faults_,
                     quorum::State{done_, lineage_});
  }

  void leave_quorum() {
    replica_.reset();
    log_.event("leave", done_);
  }

  void log_resume() const {
    if (done_ > 0) log_.event("resume", done_, newest_.folder);
  }

  bool has_shadows() const { return shadow_ && !shadow_->has_given_up(); }

  // Ends these ranks, so that others can take their place with a host that waits.
  [[noreturn]] void regroup() {
    if (has_shadows()) {
      finish_checkpoint();
    } else {
      save_what_is_whole(/*trusts_replica=*/true);
    }
    throw launch::Regroup("");
  }

  // The overrides are what a replica asks of its host.
  std::vector<unit::Sample> samples_of(int64_t step) const override {
    return rounds_ ? rounds_->samples_of(step) : supply_.of_step(step);
  }

  bool begins_round(int64_t step) const override { return rounds_ && rounds_->begins_round(step); }

  std::string sample(int64_t step, const quorum::Share& share) override {
    tell_rewards_of_progress();
    return rounds_->sample(step, share);
  }

  void accept(int64_t step, std::span<const std::string> shares) override {
    if (plan_.objective.steps_per_round() > 1) finish_checkpoint();
    rounds_->accept(step, shares);
  }

  void stop_if_asked() override {
    if (heed_files(launch::stop_requested())) throw launch::Interrupted("");
  }

  int64_t newest_checkpoint() const override { return newest_.step; }

  quorum::State load_newest_checkpoint() override {
    log_.jump_to(newest_.step);
    load(/*from_shadows=*/false);
    log_resume();
    return {done_, lineage_};
  }

  void finish_checkpoint() override {
    if (saver_.wait()) follow_output();
    const std::optional<int64_t> step = saver_.finish();
    if (!step) return;
    newest_ = {*step, output_.checkpoints().folder_of(*step)};
    log_.event("save", *step, newest_.folder);
  }

  void healed_to(const quorum::State& state) override {
    done_ = state.step;
    lineage_ = state.lineage;
    // A checkpoint of this very step would be of another lineage.
    saved_ = std::min(saved_, std::max<int64_t>(done_ - 1, 0));
    supply_.forget();
    if (rounds_) rounds_->forget();
    if (!std::exchange(has_moved_on_, true)) log_.put_back(run_.later_lines);
    log_.jump_to(done_);
  }

  void record(const char* event, int64_t step, const Json& details) override { log_.event_with(event, step, details); }

  class BaseOverwritten : public RunError {
    using RunError::RunError;
  };

  // Follows the run's folder, and throws if frozen weights that stream from their files have changed there. Returns
  // whether any rank `asks`, so that one exchange serves all three.
  bool heed_files(bool asks) {
    struct Alarms {
      bool asked;
      bool moved;
      bool overwritten;
      bool host_waits;
    };
    const std::vector<Alarms> all =
        group_.gather(Alarms{asks, output_.has_moved(), streams_ && run_.overwritten(), launch::host_waits()});
    host_waits_ = std::ranges::any_of(all, &Alarms::host_waits);
    if (all.front().moved) follow_output();
    if (std::ranges::any_of(all, &Alarms::overwritten)) throw BaseOverwritten("{}", describe_overwritten());
    return std::ranges::any_of(all, &Alarms::asked);
  }

  std::string describe_overwritten() const {
    return fmt::format("{} was overwritten while the run read from it",
                       run_.overwritten().value_or("a file of the base").string());
  }

  void follow_output() {
    const fs::path before = output_.checkpoints().path();
    if (!output_.follow()) return;
    log_.moved_to(output_.path());
    saver_.move_to(output_.checkpoints());
    if (newest_.folder.parent_path() == before) newest_.folder = output_.checkpoints().folder_of(newest_.step);
  }

  void load(bool from_shadows) {
    if (rounds_) rounds_->forget();
    from_shadows ? load_shadows() : load_files();
    if (anyone(run_.overwritten().has_value()))
      throw RunError("{}; run the same command once it is complete", describe_overwritten());
  }

  void load_shadows() {
    done_ = run_.first_step - 1;
    saved_ = newest_.step;
    supply_.load([&](const shard::StateRange& range, const ops::Matrix& values) { shadow_->read(range, values); });
  }

  void load_files() {
    done_ = newest_.step;
    // A checkpoint from another run's folder does not count as saved.
    saved_ = fs::exists(output_.checkpoints().folder_of(done_)) ? done_ : 0;
    if (plan_.fault_tolerance.is_replica())
      lineage_ = done_ == 0 ? quorum::State().lineage : checkpoint::Manifest::read(newest_.folder).lineage;
    if (done_ == 0) return supply_.load();
    const checkpoint::SavedState state(newest_.folder, checkpoint::SavedState::kOpenFilesOfARank);
    supply_.load([&](const shard::StateRange& range, const ops::Matrix& values) { state.read(range, values); });
  }

  void tell_rewards_of_progress() const {
    if (rewards_ == nullptr) return;
    const int64_t per_epoch = run_.order.steps_per_epoch() * plan_.objective.steps_per_round();
    rewards_->set_progress(done_, steps_, static_cast<double>(done_) / static_cast<double>(per_epoch));
  }

  double rate_of(int64_t step) const { return optim::learning_rate(plan_.optimizer, step, steps_); }

  // Whether a multiple of `every` is among the steps since `before`.
  bool has_passed(int64_t every, int64_t before) const { return every > 0 && done_ / every > before / every; }

  void validate_unless_done() {
    const bool due = done_ == 0 || done_ == steps_ || has_passed(plan_.length.eval_every, done_ - 1);
    // Unless it may be the best, the last step is scored only as it is saved.
    if (done_ == steps_ && result_needs_own_score(run_) && plan_.eval.best_metric().empty()) return;
    if (due) validate();
    check_patience();
  }

  void validate() {
    if (!validation_) return;
    const Validation& validation = *validation_;
    follow_output();
    if (anyone(log_.has_validated(done_))) return;
    tell_rewards_of_progress();
    faults_.reach(Phase::kValidate, done_);
    const eval::Report report = validation.score(engine_, supply_.for_validation(done_ == 0), [&] { stop_if_asked(); });
    follow_output();
    validation.keep(done_, report, [&] { save_now(); });
    // The line comes last, so that a run that is killed before it does all of this again.
    heed_caller("validation", log_.validated(done_, report.scores, report.summary()));
    check_patience();
  }

  void check_patience() {
    is_out_of_patience_ = done_ < steps_ && validation_ && validation_->is_out_of_patience(log_);
  }

  Trained finish() {
    const int64_t best = validation_ ? validation_->best_step() : 0;
    const bool is_earlier = best != 0 && best != done_;
    const std::string metric = plan_.eval.best_metric();
    const bool is_finished = done_ == steps_ || is_out_of_patience_;
    if (is_out_of_patience_) {
      log::summary("ending after step {} of {}: no better {} in {} (eval.patience)", done_, steps_, metric,
                   counted(plan_.eval.patience.value_or(0), "validation"));
    }
    if (!is_finished) log::summary("stopped by the caller after step {} of {}; {}", done_, steps_, how_to_go_on());
    const std::string hash = plan_.arithmetic.exact ? weights_hash() : "";
    if (!hash.empty()) log::summary("hash of the weights after step {}: {}", done_, hash);
    if (best != 0) log::info("{} was best after step {}, which is therefore the result", metric, best);
    const std::optional<fs::path> checkpoint =
        is_earlier ? std::optional(output_.checkpoints().best_folder()) : std::nullopt;
    faults_.reach(Phase::kResult, done_);
    save_result(run_, engine_, group_, output_, checkpoint);
    const bool is_unscored = !is_finished && !anyone(log_.has_validated(done_));
    Trained trained{.last_step = done_,
                    .result_step = is_earlier ? best : done_,
                    .is_finished = is_finished,
                    .checkpoint = newest_.folder,
                    .needs_score = validation_ && (is_earlier || is_unscored || result_needs_own_score(run_)),
                    .traffic = run::RunLog::describe(engine_.store.traffic())};
    if (!hash.empty()) trained.traffic["weights_hash"] = hash;
    if (const model::SavedInputs* saved = engine_.decoder.saved_inputs())
      trained.traffic["offloaded_activation_bytes"] = saved->moved_bytes();
    const std::optional<std::string> obstacle = trained.needs_score ? obstacle_to_scoring(run_) : std::nullopt;
    if (anyone(obstacle.has_value())) {
      log::warn("{}, so the result cannot be scored as saved", obstacle.value_or("another rank has lost the base"));
      trained.needs_score = false;
      validate();
    }
    return trained;
  }

  bool anyone(bool mine) { return training::anyone(group_, mine); }

  void save_what_is_whole(bool trusts_replica) {
    const bool is_whole = !replica_ || (replica_->settle() && trusts_replica);
    // The others need not wait for the save.
    replica_.reset();
    if (is_whole) {
      save_now();
    } else {
      done_ = newest_.step;
    }
  }

  // Returns the message to stop with.
  std::string save_for_stop(const std::string& cause, std::string_view condition = "") {
    // A replica may have committed a step with what it read from the new file.
    save_what_is_whole(/*trusts_replica=*/condition.empty());
    log_.event("stop", done_);
    profile_.report(output_.path());
    // A rank that left earlier would have the launcher kill rank 0 while it publishes.
    group_.broadcast("saved");
    return fmt::format("{} after step {} of {}; {}{}", cause, done_, steps_, saves() ? condition : "", how_to_go_on());
  }

  std::string how_to_go_on() const {
    if (!saves()) return "checkpoint.every is 0, so no checkpoint was saved";
    return fmt::format("the same command{} continues the run{}{}",
                       plan_.checkpoint.resume == "none" ? " without checkpoint.resume" : "",
                       output_.path() != plan_.output ? ", given output=" + output_.path().string() + "," : "",
                       newest_.step > 0 ? " from " + newest_.folder.string() : " from its start");
  }

  void save_now() {
    follow_output();
    finish_checkpoint();
    // Every rank takes the word of rank 0, which alone is sure to see the output folder.
    if (saves() && anyone(group_.rank() == 0 && saved_ < done_)) start_checkpoint();
    finish_checkpoint();
  }

  bool saves() const { return plan_.checkpoint.every != 0; }

  bool is_checkpoint_due(int64_t before) {
    if (!saves() || done_ == steps_) return saves();
    if (const std::optional<int64_t>& every = plan_.checkpoint.every) return has_passed(*every, before);
    return anyone(Clock::now() - last_save_ >= kAutomaticInterval);
  }

  void start_checkpoint() {
    follow_output();
    saver_.start(done_, lineage_);
    saved_ = done_;
    last_save_ = Clock::now();
    log_.sync();
    faults_.reach(Phase::kSave, done_);
  }

  struct Saved {
    int64_t step = 0;
    fs::path folder;
  };

  const PreparedRun& run_;
  const planning::Plan& plan_;
  const int64_t steps_ = plan_.length.steps;
  comm::Group& group_;
  OutputWatch& output_;
  run::RunLog& log_;
  reward::Rewards* rewards_;  // Only on rank 0 of a run that has any.
  const bool streams_ = streams_frozen_weights(run_);
  quorum::FaultInjector faults_;  // The thread of the store may call it until that has ended.
  planning::Engine engine_;
  mutable SampleSupply supply_;             // It computes references when they are first asked for.
  std::unique_ptr<SamplingRounds> rounds_;  // If the run trains on its own completions.
  std::optional<Validation> validation_;
  run::RunProfile profile_;
  checkpoint::Saver saver_;
  run::UsageLog usage_{group_, steps_};
  Saved newest_;               // The newest checkpoint that is whole.
  int64_t done_ = 0;           // The last step that was committed,
  int64_t saved_ = 0;          // and the last that is, or is being, saved.
  std::string lineage_;        // Only a replica has one.
  bool has_moved_on_ = false;  // From the checkpoint that it started with.
  bool is_out_of_patience_ = false;
  bool is_ended_by_caller_ = false;
  bool host_waits_ = false;
  Clock::time_point last_save_ = Clock::now();
  std::optional<quorum::Replica> replica_;
  std::unique_ptr<shadow::Shadow> shadow_;
};

}  // namespace

void run_training(const PreparedRun& run, const launch::Launch& launch, comm::Group& group,
                  comm::WatchedGroup* watched) {
  if (run.plan.arithmetic.exact || needs_same_matmuls_as_peers(run)) ops::run_libraries_on_one_thread();
  OutputWatch output(run, group);
  output.follow();
  run::RunLog log(group.rank() == 0, output.path(), run.plan.length.steps, run.first_step - 1, run.footprint);
  const bool has_rewards = group.rank() == 0 && run.plan.objective.name == objective::Loss::kGrpo;
  const auto rewards = has_rewards ? std::make_unique<reward::Rewards>(run.plan.objective, run.plan.eval) : nullptr;
  const std::optional<shadow::ShadowOptions> shadows = arrange_shadows(run, launch, group);
  const Trained trained = TrainingLoop(run, group, output, log, rewards.get()).run(launch, shadows, watched);
  end_run(run, trained, launch, group, output, log, rewards.get());
}

}  // namespace shardtune::training
