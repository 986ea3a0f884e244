#pragma once

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace shardtune::cli {

// The group of a verb's flags that only --help-all shows.
constexpr const char* kClusterFlags = "Flags for several hosts and for faults";

// Lays out the help of `app`, and of the verbs that it gets from now on, in 80 columns with examples first.
void set_up_help(CLI::App& app);

}  // namespace shardtune::cli
