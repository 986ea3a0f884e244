#include "comparison/run_report.h"

#include <algorithm>
#include <chrono>

#include "base/json.h"
#include "base/near_path.h"
#include "base/quantity.h"
#include "comparison/contest.h"
#include "comparison/curves.h"
#include "comparison/logged_rewards.h"
#include "comparison/stored_report.h"
#include "data/load.h"
#include "data/sources/sources.h"
#include "export/model_card.h"
#include "launch/launcher.h"
#include "plan/objective_settings.h"
#include "recipe/list_text.h"
#include "run/run_folder.h"

namespace shardtune::comparison {
namespace {

constexpr int64_t kMostLoggedRows = 200;

// The run that a report is of.
struct Subject {
  const ReportRequest& request;
  fs::path folder;  // Of the replica that is furthest on.
  const run::PastRun& run;
  recipe::Recipe trained_with;  // Only the keys that `is_heeded` names.
  int64_t step = 0;
};

bool is_heeded(const std::string& key) {
  return key == "objective.name" || key == "lora.quantize" || key == "parallel.offload";
}

bool held_out_rows(const run::Fingerprint& run) {
  const auto differs = [&](const char* key, const char* unset) {
    return run.settings.contains(key) && !run.has(key, unset);
  };
  return differs("data.validation", "none") || differs("data.validation_split", "auto");
}

// `seen` is empty if the rows that the run trained on are not known.
void add_data(Json& report, const std::string& file, int64_t rows, int64_t total, std::optional<int64_t> seen) {
  const std::string part = rows < total ? format_count(rows) + " of the " : "";
  report["data"] = {{"rows", rows},
                    {"total", total},
                    {"seen", seen ? Json(*seen) : Json()},
                    {"text", file.empty() ? fmt::format("{}{} held out from training", part, counted(total, "row"))
                                          : fmt::format("{}{} of {}", part, counted(total, "row"),
                                                        fs::path(file).filename().string())}};
  if (!seen || *seen == 0) return;
  report["notes"].push_back(
      fmt::format("The run trained on {} of these {}, so the tuned model will look better here than it is on new ones.",
                  format_count(*seen), counted(rows, "row")));
}

// The run's own sets, as its model would be given them. Throws InputError unless they are what they were.
data::LoadedData load_own_data(const Subject& subject, const infer::ModelInUse& model, Json& report) {
  const planning::ModelSettings settings(model.recipe);
  const planning::Task task = planning::task_for(model.recipe, settings);
  data::LoadedData own = data::load_data(task.data, planning::load_format(settings.source, model.recipe),
                                         model.recipe.seed, launch::threads_per_rank(1));
  if (run::digest(own) == model.run_data_digest) return own;
  if (!subject.run.fingerprint().samples_may_differ) throw InputError("its data, or how it is read, has changed");
  report["notes"].push_back(
      "This release reads the run's data differently, so the run may have trained on some of these rows.");
  return own;
}

// A mix has its columns in its entries, so those of each are tried too.
infer::ScoredSet load_named_file(const infer::ModelInUse& model, const planning::ModelSettings& settings,
                                 const data::ChatFormat& format) {
  try {
    return infer::load_scored_set(model, settings, format);
  } catch (const InputError&) {
    for (const data::MixEntry& entry : model.recipe.data.mix) {
      if (!entry.apply) continue;
      infer::ModelInUse as_entry = model;
      entry.apply(as_entry.recipe.data);
      try {
        return infer::load_scored_set(as_entry, settings, format);
      } catch (const InputError&) {
        continue;
      }
    }
    throw;
  }
}

void add_contest(const Subject& subject, Json& report) {
  const ReportRequest& request = subject.request;
  std::vector<std::string> overrides = request.overrides;
  std::vector<std::string> of_model = overrides;
  if (!request.file.empty()) {
    overrides.push_back("data.validation=" + recipe::list_text(std::span(&request.file, 1)));
    std::erase_if(of_model, [](const std::string& word) { return word.starts_with("data."); });
  }
  const infer::ModelInUse tuned = infer::find_model(subject.folder, overrides, infer::Use::kScore);
  const planning::ModelSettings settings(tuned.recipe);
  const data::ChatFormat format = planning::load_format(settings.source, tuned.recipe);
  std::optional<infer::ScoredSet> scored;
  if (!request.file.empty()) scored = load_named_file(tuned, settings, format);

  std::optional<data::LoadedData> own;
  try {
    own = load_own_data(subject, scored ? infer::find_model(subject.folder, of_model, infer::Use::kScore) : tuned,
                        report);
  } catch (const InputError& error) {
    report["notes"].push_back(fmt::format("The run's own rows cannot be read again{}: {}.",
                                          scored ? ", so it may have trained on some of these" : "", error.what()));
  }
  if (!scored && own && own->validation)
    scored = {planning::resolve_objective(planning::task_for(tuned.recipe, settings), *own->validation),
              *own->validation};
  if (!scored) {
    return report.update(describe_no_findings(
        "The held-out rows are gone", "Put the run's data back as it was, or evaluate the run on another file."));
  }
  settings.check_fits(scored->set);

  const data::Dataset* const training = own ? &own->train : nullptr;
  const Contest contest =
      Contest::hold({tuned, settings, format, *scored, training, subject.trained_with, request.rows});
  std::optional<int64_t> seen;
  if (own && run::digest(*own) == tuned.run_data_digest) seen = count_seen(contest.rows, scored->set, own->train);
  add_data(report, request.file, std::ssize(contest.rows.all), scored->set.size(), seen);
  for (const std::string& note : contest.notes) report["notes"].push_back(note);
  report["quantised"] = contest.is_quantised;
  if (contest.is_quantised) report["notes"].push_back("Both models ran on the base in 4 bits (NF4).");
  report.update(describe_findings(contest.rows, contest.rival, contest.tuned, contest.expected));
}

void add_findings(const Subject& subject, Json& report) {
  const ReportRequest& request = subject.request;
  if (request.file.empty() && !held_out_rows(subject.run.fingerprint())) {
    return report.update(describe_no_findings(
        "No rows were held out",
        "The run trained on all of its rows, so none is left to test it fairly. Evaluate it on another file."));
  }
  const bool names_rewards =
      std::ranges::any_of(request.overrides, [](const std::string& word) { return word.starts_with("objective."); });
  if (request.file.empty() && !names_rewards && subject.trained_with.objective.name == objective::Loss::kGrpo) {
    if (const auto logged = LoggedRewards::read(subject.folder, subject.step, request.rows.value_or(kMostLoggedRows))) {
      add_data(report, "", std::ssize(logged->rows.all), logged->total, 0);
      Rival base = Rival::start_of(subject.run.recipe());
      base.attempts = logged->base;
      return report.update(describe_findings(logged->rows, base, logged->tuned, "Expected"));
    }
  }
  add_contest(subject, report);
}

fs::path checked_folder(const ReportRequest& request) {
  for (const std::string& word : request.overrides) {
    if (word.starts_with("data.validation=") || word.find('=') == std::string::npos)
      throw InputError("{} is not for `report`; name a file with --data FILE", word);
  }
  fs::path folder = run::furthest_local_replica(request.run);
  if (run::RunFolder::holds_run(folder)) return folder;
  throw InputError("{} is no run; {}", request.run.string(),
                   near_path_or(request.run, "name a run's output folder, or score any model with `shardtune eval`"));
}

}  // namespace

Json make_report(const ReportRequest& request) {
  const fs::path folder = checked_folder(request);
  const std::string stamp = stamp_of_run(request.run);
  const run::PastRun past(folder);
  const Subject subject{request, folder, past, past.fingerprint().recall({}, is_heeded), past.step()};
  const auto now = std::chrono::system_clock::now().time_since_epoch();

  Json report = new_report();
  report.update({{"stamp", stamp},
                 {"created", std::chrono::duration<double>(now).count()},
                 {"weights", past.result() ? Json(digest_of_result(*past.result())) : Json()},
                 {"step", subject.step},
                 {"run", exporting::short_name(request.run)},
                 {"model", exporting::short_name(past.recipe().model)},
                 {"training", past.summary()},
                 {"file", request.file.empty() ? Json() : Json(request.file)},
                 {"data", nullptr},
                 {"quantised", false},
                 {"notes", Json::array()}});
  report["curves"] =
      describe_curves(folder, subject.trained_with.objective.name == objective::Loss::kGrpo, subject.step);
  if (!past.result())
    report["notes"].push_back(fmt::format("The run has not finished. This is its checkpoint of step {}.", past.step()));
  add_findings(subject, report);
  if (stamp_of_run(request.run) != stamp)
    throw RunError("the run in {} went on meanwhile; repeat the command once it has ended", request.run.string());
  // A model's tokens may be any bytes.
  return Json::parse(report.dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace shardtune::comparison
