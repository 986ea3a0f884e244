#pragma once

#include <string>

#include "base/json_fwd.h"
#include "hub/settings.h"
#include "studio/program.h"
#include "studio/workspace.h"

// The models that the form offers: those of the catalogue, those on this machine, and those on the Hub.
namespace shardtune::studio {

// The environment's, with the token from the page if there is one.
hub::Settings hub_settings(const Program& program);

// These three give entries of the API.
Json describe_catalogue(const hub::Settings& settings);
Json describe_cached_models(const hub::Settings& settings);
Json describe_model_folder(const fs::path& folder, const Workspace& workspace);

// A folder with the config of the model `name`, to plan from. The Hub is asked only for a model that is neither here
// nor in the catalogue, and then for that file alone.
fs::path folder_with_config(const std::string& name, const hub::Settings& settings);

}  // namespace shardtune::studio
