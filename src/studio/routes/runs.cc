// Runs: making, watching and managing them.
#include <algorithm>
#include <charconv>

#include "studio/http.h"
#include "studio/routes/routes.h"
#include "studio/run_request.h"

namespace shardtune::studio {
namespace {

constexpr int64_t kLogPieceBytes = 256 << 10;
constexpr int64_t kLongestScoresBytes = 16 << 10;

Response summaries(const std::vector<RunState>& runs) {
  Json all = Json::array();
  for (const RunState& run : runs) all.push_back(run.summary());
  return Response::of(Json{{"runs", all}});
}

Response details(const RunState& run) {
  Json json = run.summary();
  json["settings"] = run.record.settings.empty() ? for_a_copy(run.resolved) : run.record.settings;
  json["resolved"] = run.resolved.empty() ? Json() : Json(run.resolved);
  const std::vector<Json> scores = last_objects(run.folder / run::RunFolder::kEvalFile, kLongestScoresBytes);
  json["scores"] = scores.empty() ? Json() : scores.back();
  json["command"] = command_line(train_arguments(run));
  return Response::of(json);
}

Response create(Services& services, const Json& body) {
  const RunRequest request(body, services.workspace);
  if (!request.faults.empty()) throw Refusal(request.faults.begin()->second);
  const std::vector<RunState> added = services.runs.add(request.runs);
  for (const RunState& run : added) services.reports.follow(run.id);
  return summaries(added);
}

void resume(Services& services, Run& run, const Json& body) {
  refuse_other_fields(body, {"now"});
  const auto held = services.runs.hold();
  if (flag_field(body, "now")) {
    services.make_room();
    run.start(services.program, services.workspace);
  } else {
    run.enqueue(services.workspace);
  }
  services.reports.follow(run.id());
}

void stop(Services& services, Run& run, const Json& body) {
  refuse_other_fields(body, {"force"});
  const auto held = services.runs.hold();
  run.stop(flag_field(body, "force"));
}

void rename(Services& services, Run& run, const Json& body) {
  refuse_other_fields(body, {"name"});
  services.runs.rename(run.id(), checked_name(text_field(body, "name")));
}

// In whole lines, so that neither a character nor a secret is cut in two.
Response log_of(const Run& run, const Request& request) {
  const fs::path path = run.training().log_file();
  const std::optional<int64_t> from = request.number("from", 0, std::numeric_limits<int64_t>::max());
  const int64_t size = size_of(path);
  const int64_t start = std::min(from.value_or(std::max<int64_t>(size - kLogPieceBytes, 0)), size);
  std::string text = size == 0 ? "" : read_range(File(path, File::Mode::kRead), start, kLogPieceBytes);
  const size_t end = text.rfind('\n');
  if (end != std::string::npos || std::ssize(text) < kLogPieceBytes) text.resize(end + 1);
  const int64_t next = start + std::ssize(text);
  if (!from && start > 0) text.erase(0, text.find('\n') + 1);
  return Response::of(Json{{"text", text}, {"next", next}});
}

Response kill_replica(Run& run, const std::string& number) {
  size_t index = 0;
  const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), index);
  if (error != std::errc() || *end != '\0') refuse_field("replica", "a number from 0");
  run.kill_replica(index);
  return Response::of(Json::object());
}

}  // namespace

void add_run_routes(Server& server, Services& services) {
  Runs& runs = services.runs;
  Runs::finish_removals();
  const auto run_of = [&runs](const Request& request) { return runs.find(request.path_params.at("run")); };
  const auto changing = [&](void (*change)(Services&, Run&, const Json&)) {
    return [&, change, run_of](const Request& request) {
      change(services, *run_of(request), request.json());
      return details(runs.state(request.path_params.at("run")));
    };
  };
  server.route("GET", "/api/runs", [&](const Request& /*request*/) { return summaries(runs.states()); });
  server.route("POST", "/api/runs", [&](const Request& request) { return create(services, request.json()); });
  server.route("GET", "/api/runs/:run",
               [&](const Request& request) { return details(runs.state(request.path_params.at("run"))); });
  server.route("PATCH", "/api/runs/:run", changing(rename));
  server.route("POST", "/api/runs/:run/stop", changing(stop));
  server.route("POST", "/api/runs/:run/resume", changing(resume));
  server.route("DELETE", "/api/runs/:run", [&](const Request& request) {
    const auto held = runs.hold();
    services.reports.cancel(request.path_params.at("run"));
    runs.remove(request.path_params.at("run"));
    return Response::of(Json::object());
  });
  server.route("GET", "/api/runs/:run/metrics", [&, run_of](const Request& request) {
    const int64_t points = request.number("points", 2, 100'000).value_or(500);
    return Response::of(services.charts.metrics(run_of(request)->path(), points));
  });
  server.route("GET", "/api/runs/:run/usage",
               [run_of](const Request& request) { return Response::of(usage_of_ranks(run_of(request)->path())); });
  server.route("GET", "/api/runs/:run/timeline", [&, run_of](const Request& request) {
    return Response::of(services.charts.timeline(run_of(request)->path()));
  });
  server.route("GET", "/api/runs/:run/log",
               [run_of](const Request& request) { return log_of(*run_of(request), request); });
  server.route("POST", "/api/runs/:run/replicas/:replica/kill", [run_of](const Request& request) {
    return kill_replica(*run_of(request), request.path_params.at("replica"));
  });
}

}  // namespace shardtune::studio
