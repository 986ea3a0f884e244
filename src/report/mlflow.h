#pragma once

#include <memory>

#include "recipe/report_options.h"
#include "report/tracker.h"

namespace shardtune::report {

// A tracking server, over MLflow's REST API. Throws InputError if it has no address.
std::unique_ptr<Tracker> make_mlflow(const recipe::ReportOptions& options, const AllowTime& allow_time);

}  // namespace shardtune::report
