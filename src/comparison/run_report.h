#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json_fwd.h"

// Is the tuned model better? This layer tries it, and the model that its run started from, on the same rows.
namespace shardtune::comparison {

inline constexpr int64_t kMostReportRows = 5000;

struct ReportRequest {
  fs::path run;
  std::string file;                    // If empty, the rows that the run held out.
  std::optional<int64_t> rows;         // The most to score.
  std::vector<std::string> overrides;  // As for `eval`.
};

// The report as docs/report.md describes it, all in valid UTF-8. It changes nothing in the run's folder. Held-out rows
// or a base that can no longer be found are explained in the report, and other faults are thrown.
Json make_report(const ReportRequest& request);

}  // namespace shardtune::comparison
