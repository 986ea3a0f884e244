#pragma once

#include <CLI/App.hpp>

namespace shardtune::cli {

// `run`, `ls`, `cat`, `cp` and `validate`, with the arguments of torchtune's `tune`.
void add_tune_verbs(CLI::App& app);

}  // namespace shardtune::cli
