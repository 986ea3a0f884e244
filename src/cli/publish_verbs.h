#pragma once

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace shardtune::cli {

// merge, export, push and download.
void add_publish_verbs(CLI::App& app);

}  // namespace shardtune::cli
