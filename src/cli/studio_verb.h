#pragma once

#include <CLI/App.hpp>

namespace shardtune::cli {

void add_studio_verb(CLI::App& app);

}  // namespace shardtune::cli
