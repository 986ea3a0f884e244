// What a run has made: predictions, completions, exports, labelled files and downloads.
#include <limits>

#include "base/json.h"
#include "comparison/summary.h"
#include "run/run_folder.h"
#include "studio/downloads.h"
#include "studio/exports.h"
#include "studio/labelling.h"
#include "studio/routes/routes.h"
#include "studio/step_files.h"

namespace shardtune::studio {
namespace {

using run::RunFolder;

constexpr int64_t kNoLimit = std::numeric_limits<int32_t>::max();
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
    const fs::path folder = finished_export(run, kind);
    return zip_of(folder, run.path.filename().string() + "-" + kind, comparison::card_of_result(folder));
  }
  if (what == "model.gguf") return {.type = "application/octet-stream", .file = finished_export(run, "gguf")};
  if (what == "labelled.csv") return labelled_csv(run);
  if (what == "labelled.jsonl") return labelled_lines(run);
  if (what == "Modelfile" && request.number("as_saved", 0, 1) == 1)
    return {.type = "application/octet-stream", .body = modelfile_for_download(run)};
  if (what == "Modelfile")
    return {.type = "application/octet-stream", .file = finished_export(run, "gguf").replace_filename(what)};
  if (what == "log.txt") return {.type = kText, .body = read_tail(Task(run.path, "train").log_file(), 64 << 20)};
  if (what == "metrics.csv") return {.type = kCsvType, .body = csv_of(merged_log(run.path, RunFolder::kMetricsFile))};
  if (what == "predictions.csv" || what == "completions.csv") {
    const StepFiles& files = what == "predictions.csv" ? kPredictionFiles : kCompletionFiles;
    return {.type = kCsvType, .body = csv_of(files.rows(run.path, request.number("step", 0, kNoLimit)))};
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
  // These hold the runs, so that no look falls between the end of one attempt and the start of the next.
  server.route("GET", "/api/runs/:run/labels", [&, state_of](const Request& request) {
    const auto held = services.runs.hold();
    return Response::of(describe_labelling(state_of(request)));
  });
  server.route("POST", "/api/runs/:run/labels", [&, state_of](const Request& request) {
    const Json body = request.json();
    const auto held = services.runs.hold();
    start_labelling(state_of(request), body, services.workspace, services.program);
    return Response::of(describe_labelling(state_of(request)));
  });
  server.route("DELETE", "/api/runs/:run/labels", [&, state_of](const Request& request) {
    const auto held = services.runs.hold();
    stop_labelling(state_of(request));
    return Response::of(describe_labelling(state_of(request)));
  });
  server.route("GET", "/api/runs/:run/download/:what", [state_of](const Request& request) {
    const RunState run = state_of(request);
    return download(run, request).saved_as(download_name(run, request.path_params.at("what")));
  });
}

}  // namespace shardtune::studio
