#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/file.h"
#include "comm/address.h"

namespace shardtune::studio {

struct Options {
  comm::Address bind{"127.0.0.1", 8765};
  fs::path workspace = ".";
  std::vector<fs::path> other_folders;  // They count as part of the workspace.
  std::vector<std::string> host_names;  // By which browsers may call the studio, beside the usual ones.
  int64_t max_upload_bytes = int64_t{2} << 30;
  std::string version;
};

}  // namespace shardtune::studio
