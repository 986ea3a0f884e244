#pragma once

#include <functional>
#include <optional>
#include <string>

#include "comm/group.h"
#include "eval/report.h"
#include "plan/engine.h"
#include "reward/rewards.h"
#include "train/prepared_run.h"

// Scores a run's result as it was saved.
namespace shardtune::training {

// A run's last validation is of its result as `eval` would load it. This tells whether that differs from the ranks'
// weights after the last step, by a rounding, a quantised base or their arithmetic.
bool result_needs_own_score(const PreparedRun& run);

// Why this rank cannot score it, if so: it no longer finds the base of an adapter or the reference, or they do not fit.
std::optional<std::string> obstacle_to_scoring(const PreparedRun& run);

// Every rank calls it, once training has given back its memory. Only the report of rank 0 is whole. Unless all ranks
// see the `result` folder, rank 0 does the work alone.
eval::Report score_result(const PreparedRun& run, const fs::path& result, comm::Group& group, bool all_see_it,
                          const std::function<void()>& between_passes, reward::Rewards* rewards);

}  // namespace shardtune::training
