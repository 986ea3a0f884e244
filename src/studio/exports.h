#pragma once

#include <string>

#include "base/json_fwd.h"
#include "studio/http.h"
#include "studio/run.h"

// A run's weights in the forms that leave the studio: adapter, model, gguf and push.
namespace shardtune::studio {

Json describe_exports(const RunState& run);
bool is_exporting(const fs::path& run);

// These throw Refusal.
void start_export(const RunState& run, const std::string& kind, const Json& body, const Program& program);
fs::path finished_export(const RunState& run, const std::string& kind);

}  // namespace shardtune::studio
