#include "train/prepared_run.h"

#include <fmt/ranges.h>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/wrap.h"
#include "checkpoint/directory.h"
#include "hub/offline.h"
#include "launch/launcher.h"
#include "plan/memory_advice.h"
#include "run/migration.h"
#include "run/model_digest.h"
#include "run/predecessor.h"
#include "train/validation.h"

namespace shardtune::training {
namespace {

using recipe::Recipe;

// An exact run goes on with the micro-batches that it began with, on any ranks.
planning::Forecast plan_exact_sequel(const Recipe& request, const planning::Job& job, const run::Fingerprint& earlier) {
  const std::vector<std::string> keys = {"train.micro_batch_tokens", "train.share_prefixes"};
  planning::Forecast forecast = planning::choose_layout(earlier.fill(request, keys), job);
  const std::map<std::string, std::string> settings = run::settings_of(forecast.plan);
  for (const std::string& key : keys) {
    if (earlier.has(key, settings.at(key))) continue;
    throw InputError(
        "the run began with train.exact and {0}={1}, and another value would round otherwise; set {0}=auto, or "
        "train.exact=false",
        key, earlier.settings.at(key));
  }
  return forecast;
}

// Throws InputError unless the run fits.
planning::Forecast plan_layout(const Recipe& request, const planning::TrainingInputs& inputs,
                               const model::Architecture& model, const launch::Launch& launch,
                               const shadow::Survey& shadows, const run::Fingerprint* earlier = nullptr) {
  const planning::Workload workload(inputs, launch.ranks);
  const planning::Job job{inputs.training,
                          model,
                          workload,
                          {.ranks = launch.ranks,
                           .local_ranks = launch.local_ranks,
                           .forked = launch.forks(),
                           .restarts = launch.is_restarted(),
                           .kept_bytes = shadows.kept_bytes},
                          run::RunFolder::checkpoints_of(inputs.training.output).path(),
                          planning::bytes_of(inputs.data)};
  const bool stays_exact = earlier != nullptr && request.train.exact && earlier->has("train.exact", "true");
  planning::Forecast forecast =
      stays_exact ? plan_exact_sequel(request, job, *earlier) : planning::choose_layout(request, job);
  if (earlier != nullptr && !request.train.exact && earlier->ranks == launch.ranks &&
      earlier->has("train.share_prefixes", "true") == forecast.plan.layout.share_prefixes) {
    // The free memory varies from day to day, and the same layout as before gives the same bits.
    std::vector<std::string> keys = {"parallel.sharding", "train.micro_batch_tokens", "train.micro_batches_per_pass",
                                     "objective.sampling_batch"};
    if (!request.train.recompute && !request.train.recomputed_layers)
      keys.insert(keys.end(), {"train.recompute", "train.recomputed_layers"});
    // Elsewhere auto is no choice, but always 1.
    if (forecast.machine.gpu && launch.ranks > launch.local_ranks) keys.emplace_back("parallel.replicas");
    planning::Forecast as_before = planning::choose_layout(earlier->fill(request, keys), job);
    const auto offloads = [](const planning::Forecast& of) {
      return std::pair(of.plan.layout.offload, of.plan.layout.offload_activations);
    };
    if (as_before.fits() && offloads(as_before) == offloads(forecast)) return as_before;
  }
  if (!forecast.fits()) throw InputError("{}", forecast.obstacle);
  return forecast;
}

void settle_dropout(model::Config& config, const run::Fingerprint& run) {
  if (!config.unapplied_keys.empty())
    log::summary("training without the dropout that config.json gives ({})", fmt::join(config.unapplied_keys, ", "));
  if (run.ignores_attention_dropout) config.attention_dropout = 0;
}

// What would otherwise fail only once the folder has been changed.
void check_can_finish(const planning::TrainingInputs& inputs) {
  run::generation_config({planning::as_recipe(inputs.training), inputs.settings.source, inputs.data.format});
  check_validation(inputs);
}

run::KeptSettings keep_result_settings(const planning::InputsAndWeights& opened, const std::string& base_digest) {
  const planning::TrainingInputs& inputs = opened.inputs;
  const model::Architecture& model = opened.files.architecture;
  run::KeptSettings kept(
      {planning::as_recipe(inputs.training), inputs.settings.source, inputs.data.format, base_digest}, model,
      inputs.training.save_type,
      run::RunFolder::result_of(inputs.training.output, model.adapter.has_value()) += ".partial");
  if (planning::digest_of_tokenizer(inputs.data.format) == inputs.tokenizer_digest) return kept;
  throw InputError("the tokenizer in {} changed while it was read; try again once it is complete",
                   inputs.data.format.folder().string());
}

void claim_unless_used_since(run::RunFolder& folder) {
  const bool was_used = folder.earlier().has_value();
  folder.claim();
  if (folder.earlier() && !was_used)
    throw InputError("another run has just used {}; {}", folder.path().string(), folder.suggest_another());
}

void announce_resume(const planning::Plan& plan, const fs::path& checkpoint, const run::Fingerprint& earlier) {
  log::info("resuming from {}", checkpoint.string());
  if (plan.length.steps == earlier.steps) return;
  log::summary("the run grows from {} to {}{}", format_count(earlier.steps), counted(plan.length.steps, "step"),
               plan.optimizer.schedule == optim::Schedule::kConstant && plan.optimizer.warmup_ratio == 0
                   ? ""
                   : ", which changes the schedule: the steps to come get the rates of the longer run");
}

void announce_new_start(const planning::Plan& plan) {
  if (plan.fault_tolerance.is_replica())
    return log::summary(
        "with no checkpoint of its own, this replica heals from another, or else starts again at step 1");
  log::warn("with no checkpoint to continue from, the run in {} starts again at step 1", plan.output.string());
}

int64_t last_logged_step(const run::RunFolder& folder) {
  return run::split_log(folder.path() / run::RunFolder::kMetricsFile, 0).last_step;
}

// Shadows that were not kept up may be behind a checkpoint. The log tells that from a damaged one, which the run has
// gone back behind.
bool is_outdated(const shadow::Recovery& recovery, const run::RunFolder& folder) {
  const std::vector<int64_t> saved = run::RunFolder::checkpoints_of(folder.path()).steps();
  const int64_t step = recovery.commit.version.step;
  return !saved.empty() && saved.back() > step && last_logged_step(folder) > step;
}

run::Predecessor predecessor_in(const shadow::Recovery& recovery) {
  const std::string place = "the state in the shadows";
  return {.place = place,
          .fingerprint = run::Fingerprint::from_json(Json::parse(recovery.run), run::kRunFormatVersion, place),
          .step = recovery.commit.version.step};
}

// Says where a run that goes on from the shadows starts, or that it cannot.
void announce_shadows(const PreparedRun& run, const launch::Launch& launch) {
  const int64_t done = run.first_step - 1;
  if (run.shadows.recovery) log::info("going on from the shadows, after step {}", done);
  const bool had_shadows = run.plan.shadow != planning::Shadow::kNone && run.shadows.has_keepers &&
                           (run.shadows.has_history || !launch.restart_cause.empty());
  if (!had_shadows || run.logged_step <= done) return;
  log::warn("part of the state after step {} was lost together with its shadow, so the run goes back to {}",
            run.logged_step,
            run.shadows.recovery ? fmt::format("older shadows, of step {}", done)
            : done > 0           ? fmt::format("the checkpoint of step {}", done)
                                 : "its start");
}

// The best checkpoint's score cannot be compared with those on other samples.
void put_aside_best(const checkpoint::Directory& checkpoints) {
  if (const std::optional<checkpoint::Best> best = checkpoint::Best::read(checkpoints.path()))
    checkpoint::Directory::put_aside(checkpoints.best_folder(), best->step, "superseded");
}

PreparedRun assemble(const planning::Forecast& forecast, planning::InputsAndWeights&& opened,
                     const run::Fingerprint& fingerprint) {
  return {.plan = forecast.plan,
          .machine = forecast.machine,
          .footprint = forecast.footprint,
          .workload = forecast.workload,
          .settings = std::move(opened.inputs.settings),
          .files = std::move(opened.files),
          .data = std::move(opened.inputs.data),
          .order = std::move(opened.inputs.order),
          .fingerprint = fingerprint};
}

// Why the run of rank 0 is not the one that this rank's files make.
std::optional<std::string> obstacle_to_following(const run::Fingerprint& leader,
                                                 const planning::InputsAndWeights& opened) {
  const planning::TrainingInputs& inputs = opened.inputs;
  const int64_t steps = inputs.training.length.steps;
  std::vector<std::string_view> paths(run::kDataPathKeys.begin(), run::kDataPathKeys.end());
  paths.insert(paths.end(), run::kModelPathKeys.begin(), run::kModelPathKeys.end());
  paths.insert(paths.end(), run::kTeacherPathKeys.begin(), run::kTeacherPathKeys.end());
  if (auto obstacle = leader.obstacle_to(planning::as_recipe(inputs.training), leader.steps, paths)) return obstacle;
  if (run::digest(inputs.data) != leader.data) return "has other samples in data.train or data.validation";
  if (steps != leader.steps) return fmt::format("has {}, not {}", counted(leader.steps, "step"), steps);
  if (!leader.started_from(run::WeightsAtHand::of(inputs.settings, opened.files, inputs.training.from_scratch)))
    return "has other weights in `model` or lora.init";
  if (run::digest_of_teacher(inputs.training) != leader.teacher) return "has other weights in objective.teacher";
  return std::nullopt;
}

}  // namespace

fs::path PreparedRun::output() const { return folder ? folder->locate().value_or(plan.output) : plan.output; }

std::string PreparedRun::what_would_fit(int64_t available_bytes) const {
  expect(workload != nullptr, "a run with a layout");
  const planning::Job job{plan, files.architecture, *workload, machine, checkpoints.path(), planning::bytes_of(data)};
  return planning::what_would_fit(plan, job, available_bytes);
}

PreparedRun PreparedRun::lead(const Recipe& given, const launch::Launch& launch, shadow::Survey shadows,
                              const checkpoint::Screening& screening) {
  const int threads = launch::threads_per_rank(1);
  run::RunFolder folder(planning::output_folder(given));
  if (run::RunFolder::holds_run(folder.path())) folder.claim();
  checkpoint::Directory checkpoints = run::RunFolder::checkpoints_of(folder.path());
  const std::string resume = run::resume_in_effect(given, folder, checkpoints);
  std::vector<run::Predecessor> predecessors = run::find_predecessors(resume, folder);
  if (shadows.recovery && is_outdated(*shadows.recovery, folder)) shadows.recovery.reset();
  if (shadows.recovery) predecessors.push_back(predecessor_in(*shadows.recovery));
  if (!predecessors.empty()) hub::vouch_for_cached(hub::Vouched::kModelsAndData);
  const Recipe request =
      predecessors.empty() ? given : run::with_earlier_choices(given, predecessors.front().fingerprint);

  // The config and the data, and all that can be refused before the weights are downloaded.
  planning::TrainingInputs read = planning::TrainingInputs::read(request, threads);
  run::Fingerprint fingerprint{.steps = read.training.length.steps,
                               .ranks = launch.ranks,
                               .data = run::digest(read.data),
                               .classes = read.data.train.classes(),
                               .automatic = run::automatic_keys(given, predecessors),
                               .format = run::digest(read.data.format)};
  if (!predecessors.empty() && read.settings.config.attention_dropout > 0)
    fingerprint.ignores_attention_dropout = predecessors.front().fingerprint.ignores_attention_dropout;
  for (const run::Predecessor& earlier : predecessors)
    earlier.check_continued_by(read.training, fingerprint, nullptr, folder);
  settle_dropout(read.settings.config, fingerprint);
  check_can_finish(read);
  const bool is_finished = folder.is_finished() && predecessors.front().fingerprint.steps == fingerprint.steps &&
                           !folder.ended_sooner_than(given.eval);
  const planning::SecondModel* second = read.training.second.get();
  const bool is_on_hub =
      !read.settings.source.commit().empty() || (second != nullptr && !second->settings.source.commit().empty());
  if (!is_finished && is_on_hub) plan_layout(request, read, read.settings.describe(), launch, shadows);

  // The weights.
  planning::InputsAndWeights opened = planning::open_weights(request, std::move(read));
  const planning::Training& training = opened.inputs.training;
  const planning::ModelSettings& settings = opened.inputs.settings;
  const run::WeightsAtHand weights = run::WeightsAtHand::of(settings, opened.files, training.from_scratch);
  fingerprint.base = weights.base;
  fingerprint.model = weights.model;
  fingerprint.teacher = run::digest_of_teacher(training);
  for (const run::Predecessor& earlier : predecessors)
    earlier.check_continued_by(training, fingerprint, &weights, folder);
  if (settings.adapter_folder)
    run::check_adapter_base(*settings.adapter_folder, settings.source.folder(), settings.source.name());
  if (is_finished) {
    PreparedRun run = assemble({.plan = {training}}, std::move(opened), fingerprint);
    run.already_finished = true;
    return run;
  }

  // The shadows or a checkpoint, and then the layout, which completes the plan.
  const std::optional<checkpoint::Checkpoint> resumed =
      shadows.recovery ? std::nullopt : run::choose_checkpoint(resume, checkpoints, threads, screening);
  const int64_t done = shadows.recovery ? shadows.recovery->commit.version.step : resumed ? resumed->manifest.step : 0;
  if (resumed) {
    predecessors.push_back(run::Predecessor::of(resumed->folder, resumed->manifest));
    predecessors.back().check_continued_by(training, fingerprint, &weights, folder);
    if (done > fingerprint.steps) {
      throw InputError("{} is of step {}, and the new samples make only {}; raise train.epochs or train.steps",
                       resumed->folder.string(), done, fingerprint.steps);
    }
  }
  opened.prepare_for_chats();
  const planning::Forecast forecast = plan_layout(request, opened.inputs, opened.files.architecture, launch, shadows,
                                                  predecessors.empty() ? nullptr : &predecessors.front().fingerprint);
  const planning::Plan& plan = forecast.plan;
  fingerprint.settings = run::settings_of(plan);

  // The output folder.
  if (plan.layout.offload == shard::Offload::kDisk || plan.layout.offload_activations == shard::Offload::kDisk)
    create_folder(plan.layout.offload_dir);
  claim_unless_used_since(folder);
  run::KeptSettings result_settings = keep_result_settings(opened, fingerprint.base);
  for (const std::string& warning : forecast.warnings) log::warn("{}", warning);
  const std::optional<run::Fingerprint>& in_folder = folder.earlier();
  if (resumed) announce_resume(plan, resumed->folder, predecessors.back().fingerprint);
  if (done == 0 && in_folder) announce_new_start(plan);
  checkpoints.continue_from(done);
  if (in_folder && in_folder->data != fingerprint.data) put_aside_best(checkpoints);

  PreparedRun run = assemble(forecast, std::move(opened), fingerprint);
  const bool may_heal = in_folder && plan.fault_tolerance.is_replica() && resume == "auto";
  if (may_heal) run.later_lines = run::LaterLines(folder.path(), done);
  // A copy of the recipe may get samples that open alike, even if these do not.
  planning::Plan recorded = plan;
  recorded.layout.share_prefixes = request.train.share_prefixes.value_or(true);
  run.logged_step = last_logged_step(folder);
  folder.start(recorded, fingerprint, done);
  run.first_step = done + 1;
  const std::vector<int64_t> saved = checkpoints.steps();
  run.saved_step = !shadows.recovery ? done : saved.empty() ? 0 : saved.back();
  run.shadows = std::move(shadows);
  announce_shadows(run, launch);
  if (resumed) run.resumed_from = resumed->folder;
  run.checkpoints = std::move(checkpoints);
  run.folder = std::move(folder);
  run.result_settings = std::move(result_settings);
  return run;
}

std::string PreparedRun::briefing() const {
  return Json{{"plan", planning::to_message(plan)},
              {"fingerprint", fingerprint.to_json()},
              {"first_step", first_step},
              {"resumed_from", resumed_from.string()},
              {"recovery", shadows.recovery ? shadow::describe(*shadows.recovery) : Json()},
              {"saved_step", saved_step},
              {"logged_step", logged_step}}
      .dump();
}

PreparedRun PreparedRun::follow(const Recipe& given, const std::string& briefing, const launch::Launch& launch,
                                shadow::Survey shadows) {
  const Json told = Json::parse(briefing);
  const run::Fingerprint leader =
      run::Fingerprint::from_json(told.at("fingerprint"), run::kRunFormatVersion, "the message of rank 0");
  const Recipe request = run::with_earlier_choices(planning::request_from(told.at("plan"), given), leader);
  hub::vouch_for_cached(hub::Vouched::kModelsAndData);
  // One rank of a host tokenises, while the others wait for the cache.
  planning::TrainingInputs read = planning::TrainingInputs::read(request, launch::threads_per_rank(1));
  settle_dropout(read.settings.config, leader);
  planning::InputsAndWeights opened = planning::open_weights(request, std::move(read));
  if (const std::optional<std::string> obstacle = obstacle_to_following(leader, opened))
    throw InputError("rank 0 {}; start every rank with the same recipe and files", *obstacle);
  opened.prepare_for_chats();

  const planning::Forecast forecast = plan_layout(request, opened.inputs, opened.files.architecture, launch, shadows);
  PreparedRun run = assemble(forecast, std::move(opened), leader);
  run.first_step = told.at("first_step");
  run.resumed_from = told.at("resumed_from").get<std::string>();
  run.saved_step = told.at("saved_step");
  run.logged_step = told.at("logged_step");
  run.shadows = std::move(shadows);
  if (!told.at("recovery").is_null()) run.shadows.recovery = shadow::recovery_from(told.at("recovery"));
  run.checkpoints = run::RunFolder::checkpoints_of(run.plan.output);
  if (run.resumed_from.empty() || fs::exists(run.resumed_from)) return run;
  throw InputError("rank 0 resumes from {}, which is not here; put it on a file system that all hosts share",
                   fs::absolute(run.resumed_from).string());
}

}  // namespace shardtune::training
