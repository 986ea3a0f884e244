#pragma once

#include <string>

#include "hub/client.h"

namespace shardtune::hub {

struct LargeFile {
  std::string path;  // For messages.
  Body contents;
  std::string sha256;
};

// Sends `file` to the repository's LFS storage, on up to `connections` at once. Returns false if it was there already.
// After a fault it asks again what is missing, so that a file which has arrived is not sent twice.
bool store_large_file(Client& client, const std::string& repo, const LargeFile& file, int connections);

}  // namespace shardtune::hub
