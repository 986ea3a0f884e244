#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

namespace shardtune::studio {

// What the studio knows of a run that its output folder does not tell. It is kept in that folder, as
// .studio/record.json. A run from the command line has none until the studio changes something about it.
struct RunRecord {
  enum class Wish : uint8_t { kWait, kRun, kStop };

  static bool is_in(const fs::path& run);
  // Throws InputError if it is damaged, or of a later version.
  static std::optional<RunRecord> read(const fs::path& run);
  void write(const fs::path& run) const;

  // After `shardtune`.
  std::vector<std::string> train_arguments(const fs::path& run) const;

  std::string name;
  std::map<std::string, std::string> settings;  // Empty for a run from the command line.
  int64_t nproc = 1;
  int64_t replicas = 1;
  Wish wish = Wish::kRun;
  double created = 0;
  double queued = 0;
};

// --nproc and --local-replicas, where they are needed.
std::vector<std::string> launch_flags(int64_t nproc, int64_t replicas);

}  // namespace shardtune::studio
