#pragma once

#include <string>

#include "export/model_plan.h"

namespace shardtune::publish {

// Opens a run, a checkpoint, an adapter or a model, the last two as a folder or a Hub id, and any base that it needs.
// `base` is where that is, or empty for where the run or adapter says. Throws InputError.
exporting::ModelInputs open_for_export(const std::string& name, const std::string& base);

// The same, for something that must be an adapter.
exporting::ModelInputs open_for_merge(const std::string& adapter, const std::string& base);

// The adapter alone, of a run or checkpoint.
exporting::Source open_adapter_of_run(const std::string& name, const std::string& base);

}  // namespace shardtune::publish
