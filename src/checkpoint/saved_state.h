#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "weights/safetensors.h"

namespace shardtune::checkpoint {

// Checks every file of the manifest against its size and checksum, on up to `threads` threads. Throws Unusable.
void verify(const fs::path& folder, const Manifest& manifest, int threads);

// A checkpoint's values by tensor name and element range, whatever the layout that wrote them.
class SavedState {
 public:
  explicit SavedState(const fs::path& folder);

  void read(const shard::StateRange& range, const ops::Matrix& values) const;

 private:
  struct Stored {
    size_t file;
    int64_t count;
  };

  fs::path folder_;
  std::vector<weights::SafetensorsFile> files_;
  std::map<std::pair<std::string, int64_t>, Stored> ranges_;  // By name's prefix and first element.
};

}  // namespace shardtune::checkpoint
