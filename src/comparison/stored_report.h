#pragma once

#include <string>
#include <vector>

#include "base/file.h"
#include "base/json_fwd.h"

// A run's reports, each as reports/NAME.json and reports/NAME.html in its folder. docs/report.md describes them.
namespace shardtune::comparison {

inline constexpr const char* kHeldOut = "held-out";
inline constexpr const char* kReportsFolder = "reports";

// kHeldOut if `file` is empty. Every path to one file gives the same name.
std::string report_name(const std::string& file);
bool is_report_name(const std::string& name);
std::vector<std::string> stored_report_names(const fs::path& run);

// Cheap. It changes whenever the run goes on, so a report with another `stamp` is out of date.
std::string stamp_of_run(const fs::path& run);

// Of a model's or an adapter's folder: a report's `weights`.
std::string digest_of_result(const fs::path& result);

// With the format's version.
Json new_report();

// Null if there is none, or it is damaged. Throws InputError if a later release wrote it.
Json read_report(const fs::path& run, const std::string& name);

// Returns the path of the HTML file. A report that compares nothing does not replace one that did.
fs::path store_report(const fs::path& run, const std::string& name, const Json& report);

}  // namespace shardtune::comparison
