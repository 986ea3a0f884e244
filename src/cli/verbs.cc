#include "cli/verbs.h"

#include <csignal>
#include <cstring>

#include "base/log.h"
#include "base/profile.h"
#include "cli/recipe_input.h"
#include "cli/report_text.h"
#include "infer/scoring.h"
#include "launch/rank_meeting.h"
#include "plan/data_view.h"
#include "plan/plan_report.h"
#include "publish/publish.h"
#include "quorum/lighthouse.h"
#include "run/starting_point.h"
#include "train/local_replicas.h"
#include "train/train.h"

namespace shardtune::cli {
namespace {

int ranks_of(const launch::LaunchFlags& flags) { return flags.ranks_per_host.value_or(1) * flags.hosts.value_or(1); }

// Ctrl-C also ends the `tee` that reads the messages, and work must outlive that. Verbs that only print still end
// with their reader.
void outlive_reader() { std::signal(SIGPIPE, SIG_IGN); }

bool try_to_print(std::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
}

// For a verb that has outlived its reader, and has not failed by that.
void print_unless_unread(std::string_view text) {
  if (!try_to_print(text) && errno != EPIPE)
    throw RunError("cannot write to standard output: {}", std::strerror(errno));
}

}  // namespace

void print(std::string_view text) {
  if (!try_to_print(text)) throw RunError("cannot write to standard output: {}", std::strerror(errno));
}

void train(const Arguments& arguments) {
  outlive_reader();
  launch::LaunchFlags flags = arguments.launch;
  launch::Launch launch = launch::Launch::detect(flags);
  log::set_quiet(launch.first_rank != 0);
  if (arguments.profile) profile::request();
  recipe::Recipe recipe;
  launch::check_before_meeting(launch, [&] {
    recipe = run::with_starting_point(recipe_for(arguments.words, flags, launch.ranks, arguments.tune_recipe),
                                      arguments.words, publish::save_checkpoint_as_result);
  });
  if (flags.ranks_per_host != arguments.launch.ranks_per_host) launch = launch::Launch::detect(flags);
  const fs::path result = arguments.launch.local_replicas
                              ? training::train_with_local_replicas(recipe, arguments.launch)
                              : training::train(recipe, launch);
  if (launch.first_rank == 0) print_unless_unread(result.string() + "\n");
}

void plan(const Arguments& arguments) {
  launch::LaunchFlags flags = arguments.launch;
  recipe::Recipe recipe =
      run::with_starting_point(recipe_for(arguments.words, flags, ranks_of(flags)), arguments.words);
  if (flags.local_replicas)
    recipe = training::as_local_replica(recipe, ranks_of(flags) * *flags.local_replicas, arguments.lighthouse.bind);
  const planning::Forecast forecast =
      training::forecast(recipe, flags.ranks_per_host.value_or(1), flags.hosts.value_or(1), flags.max_restarts > 0);
  for (const std::string& warning : forecast.warnings) log::warn("{}", warning);
  const timing::Estimate time = timing::Estimate::on_this_machine(forecast, SHARDTUNE_VERSION);
  print(arguments.json ? planning::forecast_as_json(forecast, time) : planning::forecast_as_text(forecast, time));
}

void convert(const Arguments& arguments) {
  const recipe::foreign::Imported imported = import_words(arguments.words, ranks_of(arguments.launch));
  print(recipe::to_yaml(imported.recipe) + notes_as_comments(imported.report));
}

void lighthouse(const Arguments& arguments) {
  outlive_reader();
  quorum::serve_until_signalled(arguments.lighthouse,
                                [](const comm::Address& address) { print_unless_unread(address.url() + "\n"); });
}

void data(const Arguments& arguments) {
  const recipe::Recipe recipe =
      run::with_starting_point(import_words(arguments.words, /*ranks=*/1).recipe, arguments.words);
  if (arguments.report) return print(planning::report_data(recipe, arguments.offset));
  planning::show_data(recipe, arguments.json);
}

void eval(const Arguments& arguments) {
  infer::ModelInUse model = infer::find_model(arguments.model, arguments.words, infer::Use::kScore);
  if (arguments.exact_match) model.recipe.eval.metrics.emplace_back("exact_match");
  const fs::path file = arguments.predictions;
  if (!file.empty() && (fs::is_directory(file) || !fs::is_directory(fs::absolute(file).parent_path())))
    throw InputError("--predictions is {}; name a file in a folder that exists", file.string());
  const eval::Report report = infer::evaluate(model, {arguments.show > 0 || !file.empty(), arguments.reference});
  if (!file.empty()) report.save_predictions(file);
  print(arguments.json ? report_as_json(report, arguments.show) : report_as_text(report, arguments.show));
  if (!report.judge_failure.empty()) throw RunError("the judge gave no score: {}", report.judge_failure);
  if (report.scores.empty())
    throw RunError("there is no score, as every completion was declined; name another objective.reward");
}

}  // namespace shardtune::cli
