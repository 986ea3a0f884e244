#pragma once

#include <cstdint>
#include <optional>

#include "base/file.h"
#include "comparison/rows.h"

namespace shardtune::comparison {

// A run that learns from rewards has answered and scored its held-out prompts before step 1 and for its result. Taking
// those needs no model, no judge and none of the user's code.
struct LoggedRewards {
  // Nothing unless the folder has the predictions of both steps, for the same prompts.
  static std::optional<LoggedRewards> read(const fs::path& folder, int64_t step, int64_t most_rows);

  int64_t total = 0;  // The prompts from which the rows were chosen.
  Rows rows{.kind = Kind::kRewards};
  Attempts base;
  Attempts tuned;
};

}  // namespace shardtune::comparison
