#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "studio/runs.h"

namespace shardtune::studio {

// Has `shardtune report` run for the runs, one at a time and only while none trains. Safe for several threads.
class Reports {
 public:
  Reports(Runs& runs, const Workspace& workspace, const Program& program)
      : runs_(runs), workspace_(workspace), program_(program) {}

  // The state of each of the run's reports, that on held-out rows first.
  Json describe(const RunState& run);

  // These two throw Refusal. An empty `file` is the held-out rows. With `now`, it does not wait for other work.
  void request(const std::string& id, const std::string& file, bool now);
  static Json finished(const RunState& run, const std::string& name);

  // Requests the report on held-out rows for when the run has finished.
  void follow(const std::string& id);

  // Starts the first that waits, if nothing else is under way.
  void advance();

  // For a run that is about to train, and plans with all the free memory: those under way begin again later.
  void make_way();

  // For a run that is to be deleted.
  void cancel(const std::string& id);

 private:
  struct Wish {
    bool operator==(const Wish& other) const { return run == other.run && file == other.file; }

    std::shared_ptr<Run> run;
    std::string file;
    bool needs_finished_run = false;
  };

  void add(const Wish& wish);
  bool must_wait();

  Runs& runs_;
  const Workspace& workspace_;
  const Program& program_;
  // Both are guarded by the runs' hold.
  std::vector<Wish> wishes_;
  std::function<bool()> is_obstacle_alive_;  // Of the last thing that was in the way, if any.
};

}  // namespace shardtune::studio
