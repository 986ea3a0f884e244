#include "train/announcements.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/libraries.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/spelling.h"
#include "base/wrap.h"
#include "plan/plan_report.h"
#include "reward/settings.h"

namespace shardtune::training {
namespace {

std::string describe_method(const model::Architecture& model) {
  const int64_t frozen = model.parameter_count() - model.trained_parameter_count();
  if (!model.adapter) return frozen == 0 ? "all weights" : fmt::format("all but {} frozen", format_count(frozen));
  const bool skips_experts = model.adapter->dora && model.config.has_experts();
  return fmt::format("{} of rank {} on {} frozen{}{}", model.adapter->dora ? "DoRA" : "LoRA", model.adapter->rank,
                     format_count(frozen), model.adapter->quantised_base ? ", with the layers in NF4" : "",
                     skips_experts ? "; the experts have no adapter, as PEFT has no DoRA for them" : "");
}

}  // namespace

void announce(const PreparedRun& run, const launch::Launch& launch) {
  if (run.already_finished) {
    log::summary("this run has already finished; its result is {}", run.result().string());
    return;
  }
  const planning::Length& length = run.plan.length;
  const model::Architecture& model = run.files.architecture;
  const objective::ObjectiveOptions& objective = run.plan.objective;
  const int64_t batch = std::min(length.batch, run.data.train.size());
  const std::string step = objective.samples() ? fmt::format("{} with {} each", counted(batch, "prompt"),
                                                             counted(objective.completions(), "completion"))
                                               : counted(batch, "sample");
  log::info("steps: {}, of {}; epochs: {:.3g}", format_count(length.steps), step,
            static_cast<double>(length.steps) /
                static_cast<double>(run.order.steps_per_epoch() * objective.steps_per_round()));
  log::summary("trained parameters: {} ({})", format_count(model.trained_parameter_count()), describe_method(model));
  if (objective.name == objective::Loss::kGrpo)
    log::summary("rewards: {}", fmt::join(reward::names_of(objective.rewards), ", "));
  if (const planning::SecondModel* second = run.plan.second.get()) {
    log::summary("{}: {}, with {} frozen parameters", second->is_teacher() ? "teacher" : "reference",
                 second->is_teacher() ? objective.teacher : "the model as it starts",
                 format_count(second->architecture.parameter_count()));
  }
  log::summary("layout: {}", planning::describe_layout(run.plan, {launch.ranks, launch.local_ranks}));
  const recipe::FaultToleranceOptions& faults = run.plan.fault_tolerance;
  if (launch.is_restarted() && run.plan.shadow == planning::Shadow::kNone && !faults.is_replica()) {
    if (run.plan.checkpoint.every == 0) {
      log::warn("checkpoint.every is 0 and the run has no shadows, so each restart begins again at step 1");
    } else if (!faults.shadow) {
      log::summary("no shadows suit this run or fit beside it, so a restart goes back to the newest checkpoint");
    }
  }
  const planning::Footprint& footprint = run.footprint;
  const bool on_gpu = run.plan.engine.store.on_gpu;
  log::info("memory: {} {}, of {}", format_bytes(on_gpu ? footprint.peak_device_bytes() : footprint.peak_host_bytes()),
            on_gpu ? "on each GPU" : "for each rank", format_bytes(run.plan.layout.memory_limit));
}

void show_how_to_try(const PreparedRun& run) {
  // The library's caller is another program, and a wheel's own file is not on PATH.
  const bool is_called =
      !std::string_view(program_invocation_short_name).starts_with("shardtune") || libraries::is_wheel();
  const std::string program = is_called ? "shardtune" : shell_quote(program_invocation_name);
  const bool writes_text = run.data.format.has_tokenizer() && !run.plan.objective.has_head();
  std::vector<std::string> command = {"try it: " + program, writes_text ? "generate" : "eval",
                                      shell_quote(run.result().string())};
  // The original weights may well not fit.
  if (run.plan.lora.quantize == model::LoraOptions::Quantize::kNf4) command.emplace_back("lora.quantize=nf4");
  command.emplace_back(!writes_text         ? "data.validation=FILE"
                       : run.data.has_chats ? "--prompt 'Your question'"
                                            : "--raw --prompt 'The start of a text'");
  log::line(
      wrap_command(std::vector<std::string>{"is it better? " + program, "report", shell_quote(run.output().string())}));
  if (!run.already_finished) log::summary("saved {}", run.result().string());
  log::line(wrap_command(command));
}

}  // namespace shardtune::training
