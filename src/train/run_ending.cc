#include "train/run_ending.h"

#include <algorithm>

#include "base/caller.h"
#include "launch/stop_request.h"
#include "train/result_scoring.h"
#include "train/validation.h"

namespace shardtune::training {

bool anyone(comm::Group& group, bool mine) { return std::ranges::count(group.gather(char{mine}), 1) > 0; }

bool show_to_caller(const char* kind, const Json& line) {
  if (!Caller::get().watches()) return false;
  const std::optional<Json> reply =
      Caller::get().ask({{"kind", kind}, {"metrics", line}}, [] { return !launch::stop_requested(); });
  return reply && reply->value("end", false);
}

void end_run(const PreparedRun& run, const Trained& trained, const launch::Launch& launch, comm::Group& group,
             OutputWatch& output, const run::RunLog& log, reward::Rewards* rewards) {
  const bool saves = run.plan.checkpoint.every != 0;
  eval::Report report;
  if (trained.needs_score) {
    // Without a checkpoint there would be no going on.
    const auto stop_if_asked = [&] {
      if (!anyone(group, saves && launch::stop_requested())) return;
      throw launch::Interrupted("stopped by a signal while the result was scored; the same command finishes the run{}",
                                trained.checkpoint.empty() ? "" : " from " + trained.checkpoint.string());
    };
    const fs::path result = run.result_in(output.path());
    try {
      report = score_result(run, result, group, saves || launch.starts_all(), stop_if_asked, rewards);
    } catch (const reward::Failed& error) {
      throw launch::Stopped("{}; the result is saved in {} but has no score yet{}", error.what(), result.string(),
                            saves ? ", and the same command finishes the run" : "");
    }
  }
  output.follow();
  if (group.rank() != 0) return;
  if (trained.needs_score) {
    keep_predictions(output.path(), trained.result_step, report);
    show_to_caller("validation", log.validated_result(trained.result_step, report.scores, report.summary()));
  }
  if (trained.is_finished)
    run::RunFolder::finish(output.path(), run.fingerprint, trained.result_step, trained.last_step);
  log.event("save", trained.result_step, run.result_in(output.path()));
  if (trained.is_finished) {
    log.finished(trained.last_step, trained.traffic);
  } else {
    log.event("stop", trained.last_step);
  }
}

}  // namespace shardtune::training
