#include <CLI/CLI.hpp>
#include <memory>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/verbs.h"
#include "comparison/html.h"
#include "comparison/run_report.h"
#include "comparison/stored_report.h"
#include "comparison/summary.h"

namespace shardtune::cli {
namespace {

void write_report(const comparison::ReportRequest& request, const fs::path& output, bool as_json) {
  const bool is_page = output.extension() == ".html" || output.extension() == ".htm";
  if (!output.empty() &&
      (!is_page || fs::is_directory(output) || !fs::is_directory(fs::absolute(output).parent_path())))
    throw InputError("--output is {}; name an .html file in a folder that exists", output.string());
  const std::string name = comparison::report_name(request.file);
  comparison::read_report(request.run, name);  // Throws rather than replace a later release's.
  const Json report = comparison::make_report(request);
  fs::path page = output;
  if (!output.empty()) write_file_atomically(output, comparison::as_html(report));
  try {
    const fs::path stored = comparison::store_report(request.run, name, report);
    if (output.empty()) page = stored;
  } catch (const RunError& error) {
    if (output.empty()) throw RunError("{}; write the report elsewhere with --output FILE.html", error.what());
    log::warn("the run's folder keeps no copy of the report: {}", error.what());
  }
  print(as_json ? report.dump() + "\n" : fmt::format("{}\n{}\n", comparison::as_text(report), page.string()));
}

}  // namespace

void add_report_verb(CLI::App& app) {
  struct Flags {
    comparison::ReportRequest request;
    std::string run;
    std::string output;
    bool json = false;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& verb = *app.add_subcommand("report", "Tell whether a run's model is better than its base");
  verb.add_option("run", flags->run, "A run's output folder")->required();
  verb.add_option("overrides", flags->request.overrides, "key=value, as for eval")->type_name("");
  verb.add_option("--data", flags->request.file, "Score this file, and not the rows that the run held out");
  verb.add_option("--output", flags->output, "Also write the HTML page to this file");
  verb.add_option("--rows", flags->request.rows, "The most rows to score. By default 16 to 200, by their length")
      ->check(CLI::Range(int64_t{1}, comparison::kMostReportRows));
  verb.add_flag("--json", flags->json, "Print the whole report as JSON");
  verb.callback([flags] {
    flags->request.run = flags->run;
    write_report(flags->request, flags->output, flags->json);
  });
}

}  // namespace shardtune::cli
