#pragma once

#include <string>

#include "base/file.h"
#include "hub/client.h"

namespace shardtune::hub {

// A folder of the user's that receives a repository's files as plain files. Each appears whole or not at all: until
// then it is under .cache/shardtune in the same folder, where a later download continues it.
class PlainFolder {
 public:
  // Throws InputError if another process is writing there.
  explicit PlainFolder(fs::path folder);
  PlainFolder(const PlainFolder&) = delete;
  PlainFolder& operator=(const PlainFolder&) = delete;
  ~PlainFolder();

  // Both do nothing if the file is there already with the right contents.
  void download(Client& client, const RemoteFile& file) const;
  void copy(const fs::path& cached, const std::string& path) const;

 private:
  void move_into_place(const fs::path& staged, const std::string& path) const;

  fs::path folder_;
  fs::path staging_;
  File lock_;
};

}  // namespace shardtune::hub
