#pragma once

#include <string>

#include "eval/report.h"

// What `eval` prints: the scores, and the first `shown` predictions.
namespace shardtune::cli {

std::string report_as_json(const eval::Report& report, int64_t shown);
std::string report_as_text(const eval::Report& report, int64_t shown);

}  // namespace shardtune::cli
