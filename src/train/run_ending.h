#pragma once

#include "base/json.h"
#include "launch/launch.h"
#include "reward/rewards.h"
#include "run/run_log.h"
#include "train/output_watch.h"
#include "train/prepared_run.h"

namespace shardtune::training {

// What training leaves to be done once its memory is free.
struct Trained {
  int64_t last_step = 0;
  int64_t result_step = 0;
  bool is_finished = true;  // Unless its caller has ended it.
  fs::path checkpoint;      // Of the last step, if there is one.
  bool needs_score = false;
  Json traffic;
};

// Scores the result as it was saved, if need be, and records the run's end. Every rank calls it.
void end_run(const PreparedRun& run, const Trained& trained, const launch::Launch& launch, comm::Group& group,
             OutputWatch& output, const run::RunLog& log, reward::Rewards* rewards);

// Whether it is so on any rank.
bool anyone(comm::Group& group, bool mine);

// For rank 0. Shows a line of the logs to a caller that watches, and returns whether that wants the run to end.
bool show_to_caller(const char* kind, const Json& line);

}  // namespace shardtune::training
