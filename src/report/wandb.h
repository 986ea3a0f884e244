#pragma once

#include <memory>
#include <string_view>

#include "recipe/report_options.h"
#include "report/tracker.h"

namespace shardtune::report {

// The text of wandb_client.py.
extern const std::string_view kWandbClient;

// Weights & Biases, through its Python client. Throws InputError if that cannot be loaded.
std::unique_ptr<Tracker> make_wandb(const recipe::ReportOptions& options, const AllowTime& allow_time);

}  // namespace shardtune::report
