#include "studio/reports.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "comparison/stored_report.h"

namespace shardtune::studio {
namespace {

constexpr std::string_view kReportTaskPrefix = "report-";

Task report_task(const fs::path& run, const std::string& name) { return {run, std::string(kReportTaskPrefix) + name}; }

std::vector<std::string> names_of_report_tasks(const fs::path& run) {
  std::vector<std::string> names;
  std::error_code absent;
  for (const fs::path& folder : fs::directory_iterator(run / Workspace::kOwnFolder, absent)) {
    const std::string name = folder.filename();
    if (name.starts_with(kReportTaskPrefix)) names.push_back(name.substr(kReportTaskPrefix.size()));
  }
  return names;
}

std::string file_named_in(const Json& object) {
  return object.contains("file") && object.at("file").is_string() ? object.at("file").get<std::string>() : "";
}

// A report shows rows of the run's data, which for a run from the command line may be anywhere.
std::optional<Refusal> data_outside(const RunState& run, const Workspace& workspace) {
  Settings paths = run.resolved;
  std::erase_if(paths,
                [](const auto& entry) { return entry.first != "data.train" && entry.first != "data.validation"; });
  for (const auto& [key, fault] : faults_in(paths, workspace)) {
    if (fault.status() == Status::kForbidden) return fault;
  }
  return std::nullopt;
}

void start_report(const RunState& run, const std::string& file, const Program& program) {
  // The command line may have made the folder, and other users may be able to read the run's.
  create_private_folder(run.path / comparison::kReportsFolder);
  fs::permissions(run.path / comparison::kReportsFolder, fs::perms::owner_all);
  Words words = {"report", "./" / run.path};
  if (!file.empty()) words.push_back("--data=" + file);
  const Json note = {{"file", file}, {"stamp", comparison::stamp_of_run(run.path)}, {"began", seconds_now()}};
  report_task(run.path, comparison::report_name(file)).start(program, words, note);
}

Json state_of_report(const RunState& run, const std::string& name) {
  const Task task = report_task(run.path, name);
  // This comes first: a process that is gone has written all that it will.
  const bool is_alive = task.is_alive();
  const Json note = task.note();
  Json state = {{"name", name},        {"file", text_or_null(file_named_in(note))},
                {"status", "absent"},  {"message", nullptr},
                {"progress", nullptr}, {"created", nullptr}};
  if (is_alive) {
    state.update({{"status", "working"}, {"progress", task.progress()}});
    return state;
  }
  try {
    const std::string stamp = comparison::stamp_of_run(run.path);
    const Json report = comparison::read_report(run.path, name);
    if (!note.is_object()) state["file"] = text_or_null(file_named_in(report));
    const bool is_current = report.is_object() && report.at("stamp") == stamp;
    const bool has_failed = note.is_object() && note.at("stamp") == stamp && task.result().empty() &&
                            !(is_current && report.at("created") > note.at("began"));
    if (has_failed)
      state.update({{"status", "failed"}, {"message", task.error().empty() ? kVanished : task.error()}});
    else if (is_current)
      state.update({{"status", "ready"}, {"created", report.at("created")}});
  } catch (const std::exception& error) {
    state.update({{"status", "failed"}, {"message", error.what()}});
  }
  return state;
}

}  // namespace

Json Reports::describe(const RunState& run) {
  const auto held = runs_.hold();
  std::map<std::string, Json> states = {{comparison::kHeldOut, {}}};
  for (const auto& names : {comparison::stored_report_names(run.path), names_of_report_tasks(run.path)}) {
    for (const std::string& name : names) states[name];
  }
  for (auto& [name, state] : states) {
    state = state_of_report(run, name);
    if (const auto refusal = state.at("status") == "absent" ? data_outside(run, workspace_) : std::nullopt)
      state.update({{"status", "failed"}, {"message", refusal->what()}});
  }
  for (const Wish& wish : wishes_) {
    if (wish.run->id() != run.id || (wish.needs_finished_run && run.status != RunStatus::kFinished)) continue;
    const std::string name = comparison::report_name(wish.file);
    states[name] = state_of_report(run, name);
    states[name].update({{"file", text_or_null(wish.file)},
                         {"status", is_obstacle_alive_ && is_obstacle_alive_() ? "waiting" : "working"},
                         {"message", nullptr},
                         {"created", nullptr}});
  }
  Json all = Json::array({states.at(comparison::kHeldOut)});
  for (const auto& [name, state] : states) {
    if (!state.at("file").is_null()) all.push_back(state);
  }
  return {{"reports", all}};
}

Json Reports::finished(const RunState& run, const std::string& name) {
  Json report = comparison::is_report_name(name) ? comparison::read_report(run.path, name) : Json();
  if (report.is_null())
    throw Refusal(Status::kNotFound, fmt::format("{} has no report {}; ask for it first", run.record.name, name));
  if (report.value("stamp", "") != comparison::stamp_of_run(run.path))
    throw Refusal(Status::kWrongState, "the run has gone on since that report was made; ask for it again");
  return report;
}

void Reports::add(const Wish& wish) {
  std::erase(wishes_, wish);
  wishes_.push_back(wish);
}

void Reports::request(const std::string& id, const std::string& file, bool now) {
  const auto held = runs_.hold();
  const Wish wish{runs_.find(id), file};
  const RunState run = wish.run->state();
  if (run.is_alive() || run.status == RunStatus::kQueued) refuse_state(run, "wait until it has ended, or stop it");
  if (run.step_of_weights == 0) refuse_state(run, "it has saved no weights to evaluate");
  if (const std::optional<Refusal> refusal = data_outside(run, workspace_)) throw Refusal(*refusal);
  if (report_task(run.path, comparison::report_name(file)).is_alive()) return;
  if (now) {
    std::erase(wishes_, wish);
    return start_report(run, file, program_);
  }
  add(wish);
  advance();
}

void Reports::follow(const std::string& id) {
  const auto held = runs_.hold();
  add({runs_.find(id), "", /*needs_finished_run=*/true});
}

bool Reports::must_wait() {
  is_obstacle_alive_ = nullptr;
  for (const RunState& run : runs_.states()) {
    if (run.is_alive() || run.status == RunStatus::kQueued) {
      is_obstacle_alive_ = [other = runs_.find(run.id)] {
        const RunState state = other->state();
        return state.is_alive() || state.status == RunStatus::kQueued;
      };
    }
    for (const std::string& name : names_of_report_tasks(run.path)) {
      if (const Task task = report_task(run.path, name); task.is_alive())
        is_obstacle_alive_ = [task] { return task.is_alive(); };
    }
  }
  return is_obstacle_alive_ != nullptr;
}

void Reports::advance() {
  const auto held = runs_.hold();
  // This is asked all the time, and should take nothing from the run that is under way.
  if (wishes_.empty() || (is_obstacle_alive_ && is_obstacle_alive_()) || must_wait()) return;
  while (!wishes_.empty()) {
    const Wish wish = wishes_.front();
    wishes_.erase(wishes_.begin());
    const RunState run = wish.run->state();
    const bool is_due =
        wish.needs_finished_run
            ? run.status == RunStatus::kFinished && state_of_report(run, comparison::kHeldOut).at("status") == "absent"
            : run.step_of_weights > 0;
    if (!is_due) continue;
    start_report(run, wish.file, program_);
    must_wait();
    return;
  }
}

void Reports::make_way() {
  const auto held = runs_.hold();
  for (const RunState& run : runs_.states()) {
    for (const std::string& name : names_of_report_tasks(run.path)) {
      const Task task = report_task(run.path, name);
      if (!task.is_alive()) continue;
      add({runs_.find(run.id), file_named_in(task.note())});
      task.discard();
    }
  }
}

void Reports::cancel(const std::string& id) {
  const auto held = runs_.hold();
  const std::shared_ptr<Run> run = runs_.find(id);
  std::erase_if(wishes_, [&](const Wish& wish) { return wish.run == run && !run->state().is_alive(); });
  for (const std::string& name : names_of_report_tasks(run->path())) {
    if (const Task task = report_task(run->path(), name); task.is_alive()) task.discard();
  }
}

}  // namespace shardtune::studio
