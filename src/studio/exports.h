#pragma once

#include <string>

#include "base/json_fwd.h"
#include "studio/http.h"
#include "studio/run.h"

// A run's weights in the forms that leave the studio: adapter, model, gguf and push.
namespace shardtune::studio {

Json describe_exports(const RunState& run);

// These throw Refusal.
void start_export(const RunState& run, const std::string& kind, const Json& body, const Program& program);
fs::path finished_export(const RunState& run, const std::string& kind);

// What a browser calls a run's download, such as model.gguf.
std::string download_name(const RunState& run, const std::string& what);

// The GGUF file's Modelfile, for a copy that is saved under that name.
std::string modelfile_for_download(const RunState& run);

}  // namespace shardtune::studio
