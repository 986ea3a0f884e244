#pragma once

#include "base/json_fwd.h"
#include "studio/http.h"
#include "studio/run.h"

// A run's model answering each row of a file of the workspace. A run keeps the answers for one file, the latest.
namespace shardtune::studio {

Json describe_labelling(const RunState& run);

// These throw Refusal.
void start_labelling(const RunState& run, const Json& body, const Workspace& workspace, const Program& program);
void stop_labelling(const RunState& run);
Response labelled_csv(const RunState& run);
Response labelled_lines(const RunState& run);

}  // namespace shardtune::studio
