#pragma once

#include "base/file.h"
#include "hub/client.h"

namespace shardtune::hub {

// Downloads `file` to `destination`, which appears only once its size and, for a large file, its SHA-256 are right.
// Until then the bytes gather in `destination`.incomplete, from which a later call continues.
// The caller keeps other processes away from both.
void download(Client& client, const RemoteFile& file, const fs::path& destination);

}  // namespace shardtune::hub
