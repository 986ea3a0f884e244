#pragma once

#include <memory>
#include <optional>

#include "checkpoint/directory.h"
#include "launch/launch.h"
#include "plan/planner.h"
#include "plan/training_inputs.h"
#include "run/fingerprint.h"
#include "run/result_settings.h"
#include "run/run_folder.h"
#include "run/run_log.h"
#include "shadow/survey.h"

namespace shardtune::training {

// All that the ranks need for their first step: the plan, and the inputs that it was made for.
struct PreparedRun {
  // For rank 0, or for the process that forks every rank: makes the plan, checks it against the run that it continues,
  // chooses the shadows or a checkpoint, and takes over the output folder. Throws InputError before it has changed
  // anything.
  static PreparedRun lead(const recipe::Recipe& given, const launch::Launch& launch, shadow::Survey shadows,
                          const checkpoint::Screening& screening = {});

  // For a rank that was started apart from rank 0, whose `briefing` has its plan.
  static PreparedRun follow(const recipe::Recipe& given, const std::string& briefing, const launch::Launch& launch,
                            shadow::Survey shadows);
  std::string briefing() const;

  // After running out of device memory, of which there was `available_bytes` in all: advice, as a clause.
  std::string what_would_fit(int64_t available_bytes) const;

  // A file of the weights, or of a second model's, that has been written to since it was opened.
  std::optional<fs::path> overwritten() const { return planning::overwritten_file(files, plan.second.get()); }

  // For the leader, where the folder is now.
  fs::path output() const;
  fs::path result() const { return result_in(output()); }
  fs::path result_in(const fs::path& run) const {
    return run::RunFolder::result_of(run, files.architecture.adapter.has_value());
  }

  const planning::Plan plan;  // It has no layout if the run has already finished.
  planning::Machine machine;
  planning::Footprint footprint;
  std::shared_ptr<const planning::Workload> workload;  // With the layout.
  planning::ModelSettings settings;
  planning::ModelFiles files;
  data::LoadedData data;
  data::SampleOrder order;
  run::Fingerprint fingerprint;
  bool already_finished = false;
  int64_t first_step = 1;
  fs::path resumed_from;    // The checkpoint of the step before, unless that is 0 or the shadows have it.
  shadow::Survey shadows;   // With a recovery, on every rank, if the run goes on from that.
  int64_t saved_step = 0;   // Of the newest checkpoint up to there.
  int64_t logged_step = 0;  // The last that metrics.jsonl had before it was cut back.
  checkpoint::Directory checkpoints{""};
  std::optional<run::RunFolder> folder;  // Only the leader has it.
  run::KeptSettings result_settings;     // Likewise.
  run::LaterLines later_lines;
};

}  // namespace shardtune::training
