// MLflow cannot take a point back, and keeps each that it is given. So a curve gets only the steps after its newest.
#include "report/mlflow.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/environment.h"
#include "report/mlflow_api.h"

namespace shardtune::report {
namespace {

// The limits of one runs/log-batch.
constexpr size_t kMostPoints = 1000;
constexpr size_t kMostParams = 100;
constexpr size_t kLongestParam = 6000;

constexpr const char* kIdTag = "shardtune.id";
constexpr const char* kDefaultExperiment = "0";
constexpr std::array kStatuses = {"FINISHED", "KILLED", "FAILED"};  // By Ending.

int64_t now_ms() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::milliseconds>(now).count();
}

// A run's params, tags, or the newest point of each of its metrics, by their keys.
std::map<std::string, Json> entries_of(const Json& run, const char* kind) {
  std::map<std::string, Json> entries;
  for (const Json& entry : run.value("data", Json::object()).value(kind, Json::array()))
    entries[entry.at("key")] = entry;
  return entries;
}

// Protobuf's JSON may quote a 64-bit number.
int64_t step_of(const Json& point) {
  const Json step = point.value("step", Json(0));
  return step.is_string() ? hub::leading_number(step.get<std::string>()).value_or(0) : step.get<int64_t>();
}

// A caller's metric may have any name, and one that MLflow refuses would hold up all the others.
std::string metric_key(std::string name) {
  const auto is_refused = [](unsigned char c) { return c < 128 && std::isalnum(c) == 0 && c != '-' && c != ' '; };
  std::ranges::replace_if(name | std::views::drop(name.find('/') + 1), is_refused, '_');
  return name;
}

class Mlflow final : public Tracker {
 public:
  Mlflow(const recipe::ReportOptions& options, AllowTime allow_time)
      : options_(options), allow_time_(std::move(allow_time)), api_(options.mlflow_url) {}

  std::optional<std::string> open(Record& record, bool is_running) override {
    const Json run = find_or_create_run(record);
    const Json& info = run.at("info");
    run_id_ = info.at("run_id");
    status_ = info.value("status", "");
    record.note("run_id", run_id_);
    for (const auto& [name, point] : entries_of(run, "metrics")) newest_steps_[name] = step_of(point);
    send_settings(record, run);
    if (!options_.name.empty() && options_.name != info.value("run_name", ""))
      post("runs/update", {{"run_id", run_id_}, {"run_name", options_.name}, {"status", status_}});
    if (is_running) set_status("RUNNING");
    return fmt::format("{}/#/experiments/{}/runs/{}", api_.address(),
                       hub::percent_encode(info.value("experiment_id", "")), hub::percent_encode(run_id_));
  }

  void send(const Curves& curves, std::optional<Ending> ending) override {
    Json points = Json::array();
    const auto add_new_points = [&](int64_t number, const LoggedStep& step) {
      for (const auto& [figure, value] : step.figures()) {
        const std::string name = metric_key(figure);
        int64_t& newest = newest_steps_.try_emplace(name, -1).first->second;
        if (number <= newest) continue;
        newest = number;
        points.push_back({{"key", name}, {"value", value}, {"timestamp", step.time_ms}, {"step", number}});
        if (points.size() == kMostPoints) log_batch("metrics", points);
      }
    };
    for (const auto& [number, step] : curves.from(first_open_step_)) add_new_points(number, step);
    first_open_step_ = curves.last_step();
    // The result may be an earlier step.
    if (const std::optional<int64_t> result = curves.result_step()) {
      for (const auto& [number, step] : curves.from(*result) | std::views::take(1)) add_new_points(number, step);
    }
    log_batch("metrics", points);
    if (ending) set_status(kStatuses.at(static_cast<size_t>(*ending)));
  }

 private:
  Json post(const std::string& endpoint, const Json& body) {
    Json answer = api_.post(endpoint, body);
    allow_time_(kPatience);
    return answer;
  }

  // Sends and empties `entries`.
  void log_batch(const char* kind, Json& entries) {
    if (!entries.empty()) post("runs/log-batch", {{"run_id", run_id_}, {kind, std::exchange(entries, Json::array())}});
  }

  void set_status(const std::string& status) {
    if (status == status_) return;
    Json update = {{"run_id", run_id_}, {"status", status}};
    if (status != "RUNNING") update["end_time"] = now_ms();
    post("runs/update", update);
    status_ = status;
  }

  Json find_or_create_run(const Record& record) {
    for (const std::string& id : {record.noted("run_id"), environment_variable("MLFLOW_RUN_ID").value_or("")}) {
      const Json found = id.empty() ? Json() : api_.find("runs/get?run_id=" + hub::percent_encode(id));
      if (!found.is_null() && found.at("run").at("info").value("lifecycle_stage", "") != "deleted") return found["run"];
    }
    const std::string experiment = find_or_create_experiment();
    // The server may have created it and failed to say so.
    const std::string filter = fmt::format("tags.`{}` = '{}'", kIdTag, record.id());
    const Json found = post("runs/search", {{"experiment_ids", Json::array({experiment})}, {"filter", filter}});
    if (!found.value("runs", Json::array()).empty()) return found["runs"][0];
    const Json tags = {{{"key", kIdTag}, {"value", record.id()}},
                       {{"key", "mlflow.source.name"}, {"value", "shardtune"}}};
    return post("runs/create", {{"experiment_id", experiment},
                                {"run_name", options_.name.empty() ? record.folder_name() : options_.name},
                                {"start_time", now_ms()},
                                {"tags", tags}})
        .at("run");
  }

  std::string find_or_create_experiment() {
    const std::string name =
        options_.project.empty() ? environment_variable("MLFLOW_EXPERIMENT_NAME").value_or("") : options_.project;
    if (name.empty()) return environment_variable("MLFLOW_EXPERIMENT_ID").value_or(kDefaultExperiment);
    const Json found = api_.find("experiments/get-by-name?experiment_name=" + hub::percent_encode(name));
    if (found.is_null()) return post("experiments/create", {{"name", name}}).at("experiment_id");
    if (found.at("experiment").value("lifecycle_stage", "") == "deleted")
      throw InputError("its experiment '{}' is deleted; restore it, or name another in report.project", name);
    return found["experiment"].at("experiment_id");
  }

  // A param cannot be changed, so a setting that a resumed run has changed becomes a tag of the same name.
  void send_settings(const Record& record, const Json& run) {
    const std::map<std::string, Json> params = entries_of(run, "params");
    const std::map<std::string, Json> tags = entries_of(run, "tags");
    std::map<std::string, Json> batches = {{"params", Json::array()}, {"tags", Json::array()}};
    for (const auto& [name, whole] : record.settings()) {
      const std::string value = whole.substr(0, kLongestParam);
      const bool is_new = !params.contains(name);
      if (!is_new && (tags.contains(name) ? tags : params).at(name).value("value", "") == value) continue;
      const char* const kind = is_new ? "params" : "tags";
      batches[kind].push_back({{"key", name}, {"value", value}});
      if (batches[kind].size() == kMostParams) log_batch(kind, batches[kind]);
    }
    for (auto& [kind, entries] : batches) log_batch(kind.c_str(), entries);
  }

  const recipe::ReportOptions options_;
  const AllowTime allow_time_;
  MlflowApi api_;
  std::string run_id_;
  std::string status_;
  std::map<std::string, int64_t> newest_steps_;  // Of each metric.
  int64_t first_open_step_ = 0;                  // Those before it are sent, and will get no more figures.
};

}  // namespace

std::unique_ptr<Tracker> make_mlflow(const recipe::ReportOptions& options, const AllowTime& allow_time) {
  return std::make_unique<Mlflow>(options, allow_time);
}

}  // namespace shardtune::report
