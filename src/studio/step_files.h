#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/json_fwd.h"
#include "run/run_folder.h"

// What a run, or any of its replicas, writes in a file for each of some steps. Asking for a step that has none throws
// a Refusal, and asking for no step gives the newest.
namespace shardtune::studio {

struct StepFiles {
  std::vector<Json> rows(const fs::path& run, std::optional<int64_t> step) const;

  const char* folder;
  fs::path (*file_of)(const fs::path& output, int64_t step);
};

inline constexpr StepFiles kPredictionFiles{run::RunFolder::kPredictions, run::RunFolder::predictions_of};
inline constexpr StepFiles kCompletionFiles{run::RunFolder::kCompletions, run::RunFolder::completions_of};

struct StepPage {
  std::optional<int64_t> step;
  int64_t offset = 0;  // In predictions, or in groups of completions.
  int64_t limit = 0;
};

Json page_of_predictions(const fs::path& run, const StepPage& page);
Json page_of_completions(const fs::path& run, const StepPage& page);

}  // namespace shardtune::studio
