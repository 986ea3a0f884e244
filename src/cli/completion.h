#pragma once

#include <CLI/App.hpp>

namespace shardtune::cli {

// The verb `completion`. Its scripts know nothing of shardtune: at each Tab they ask the program, which answers from
// `app` and the recipe's schema.
void add_completion_verb(CLI::App& app);

}  // namespace shardtune::cli
