#pragma once

#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace shardtune::comparison {

extern const std::string_view kReportStyle;  // report.css

// One page that has no script and loads nothing.
std::string as_html(const Json& report);

}  // namespace shardtune::comparison
