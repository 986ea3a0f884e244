// Whether a run's model is better than its base.
#include "base/json.h"
#include "comparison/html.h"
#include "comparison/stored_report.h"
#include "recipe/list_text.h"
#include "studio/routes/routes.h"

namespace shardtune::studio {
namespace {

// Empty for the held-out rows.
std::string file_to_evaluate(const Json& body, const Workspace& workspace) {
  std::string file = text_field(body, "file");
  if (file.empty()) return file;
  workspace.require(file, "file");
  if (std::error_code absent; !fs::is_regular_file(file, absent)) refuse_field("file", "a data file in the workspace");
  checked_recipe({{"data.validation", recipe::list_text(std::span(&file, 1))}}, workspace);
  return file;
}

}  // namespace

void add_report_routes(Server& server, Services& services) {
  const auto state_of = [&services](const Request& request) {
    return services.runs.find(request.path_params.at("run"))->state();
  };
  server.route("GET", "/api/runs/:run/reports", [&, state_of](const Request& request) {
    return Response::of(services.reports.describe(state_of(request)));
  });
  server.route("POST", "/api/runs/:run/reports", [&, state_of](const Request& request) {
    const Json body = request.json();
    refuse_other_fields(body, {"file", "now"});
    const std::string file = file_to_evaluate(body, services.workspace);
    services.reports.request(request.path_params.at("run"), file, flag_field(body, "now"));
    Json answer = services.reports.describe(state_of(request));
    answer["name"] = comparison::report_name(file);
    return Response::of(answer);
  });
  server.route("GET", "/api/runs/:run/reports/:name", [state_of](const Request& request) {
    return Response::of(Reports::finished(state_of(request), request.path_params.at("name")));
  });
  server.route("GET", "/api/runs/:run/reports/:name/download", [state_of](const Request& request) {
    const RunState run = state_of(request);
    const Json report = Reports::finished(run, request.path_params.at("name"));
    return Response{.type = "text/html; charset=utf-8", .body = comparison::as_html(report)}.saved_as(
        run.path.filename().string() + "-report.html");
  });
}

}  // namespace shardtune::studio
