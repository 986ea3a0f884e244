#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "studio/run_record.h"
#include "studio/settings.h"

// From what the form asks for to the runs that it comes to.
namespace shardtune::studio {

constexpr int64_t kMostRanks = 1024;
constexpr int64_t kMostReplicas = 64;

struct RunRequest {
  // Throws Refusal if the body has the wrong shape.
  RunRequest(const Json& body, const Workspace& workspace);

  std::vector<RunRecord> runs;  // One for each combination of the grid, or none if there are faults.
  std::map<std::string, Refusal> faults;
};

// Throws Refusal for one that is empty, too long or not one line.
std::string checked_name(const std::string& given);

}  // namespace shardtune::studio
