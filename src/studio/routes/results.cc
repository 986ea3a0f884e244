// What a run has made: predictions, completions, exports and downloads.
#include <limits>

#include "base/json.h"
#include "run/run_folder.h"
#include "studio/downloads.h"
#include "studio/exports.h"
#include "studio/routes/routes.h"
#include "studio/step_files.h"

namespace shardtune::studio {
namespace {

using run::RunFolder;

constexpr int64_t kNoLimit = std::numeric_limits<int32_t>::max();
constexpr const char* kCsv = "text/csv; charset=utf-8";
constexpr const char* kText = "text/plain; charset=utf-8";

StepPage wanted_page(const Request& request) {
  return {.step = request.number("step", 0, kNoLimit),
          .offset = request.number("offset", 0, kNoLimit).value_or(0),
          .limit = request.number("limit", 1, 1000).value_or(50)};
}

Response download(const RunState& run, const Request& request) {
  const std::string& what = request.path_params.at("what");
  if (what == "adapter.zip" || what == "model.zip") {
    const std::string kind = fs::path(what).stem();
    return zip_of(finished_export(run, kind), run.path.filename().string() + "-" + kind);
  }
  if (what == "model.gguf") return {.type = "application/octet-stream", .file = finished_export(run, "gguf")};
  if (what == "Modelfile")
    return {.type = "application/octet-stream", .file = finished_export(run, "gguf").replace_filename(what)};
  if (what == "log.txt") return {.type = kText, .body = read_tail(Task(run.path, "train").log_file(), 64 << 20)};
  if (what == "metrics.csv") return {.type = kCsv, .body = csv_of(merged_log(run.path, RunFolder::kMetricsFile))};
  if (what == "predictions.csv" || what == "completions.csv") {
    const StepFiles& files = what == "predictions.csv" ? kPredictionFiles : kCompletionFiles;
    return {.type = kCsv, .body = csv_of(files.rows(run.path, request.number("step", 0, kNoLimit)))};
  }
  if (what != "recipe.yaml") throw Refusal(Status::kNotFound, fmt::format("a run has no {} to download", what));
  if (const fs::path file = run.folder / RunFolder::kRecipeFile; is_there(file))
    return {.type = kText, .body = read_file(file)};
  return {.type = kText, .body = recipe::to_yaml(recipe::read_recipe(std::nullopt, overrides_of(run.record.settings)))};
}

}  // namespace

void add_result_routes(Server& server, Services& services) {
  const auto state_of = [&services](const Request& request) {
    return services.runs.find(request.path_params.at("run"))->state();
  };
  server.route("GET", "/api/runs/:run/predictions", [state_of](const Request& request) {
    return Response::of(page_of_predictions(state_of(request).path, wanted_page(request)));
  });
  server.route("GET", "/api/runs/:run/completions", [state_of](const Request& request) {
    return Response::of(page_of_completions(state_of(request).path, wanted_page(request)));
  });
  server.route("GET", "/api/runs/:run/exports",
               [state_of](const Request& request) { return Response::of(describe_exports(state_of(request))); });
  server.route("POST", "/api/runs/:run/exports/:kind", [&, state_of](const Request& request) {
    const Json body = request.json();
    const auto held = services.runs.hold();
    start_export(state_of(request), request.path_params.at("kind"), body, services.program);
    return Response::of(describe_exports(state_of(request)));
  });
  server.route("GET", "/api/runs/:run/download/:what", [state_of](const Request& request) {
    const RunState run = state_of(request);
    return download(run, request).saved_as(run.path.filename().string() + "-" + request.path_params.at("what"));
  });
}

}  // namespace shardtune::studio
