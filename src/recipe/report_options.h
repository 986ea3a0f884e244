#pragma once

#include <string>
#include <vector>

namespace shardtune::recipe {

// The recipe's `report` section.
struct ReportOptions {
  std::vector<std::string> to;
};

}  // namespace shardtune::recipe
