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

  // Whether it has the parameter's weights, as it does if that was trained.
  bool holds(const unit::Parameter& parameter) const;
  void read_weights(const unit::Parameter& parameter, int64_t first_element, const ops::Matrix& values) const;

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
