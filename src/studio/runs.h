#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "studio/run.h"
#include "studio/workspace.h"

namespace shardtune::studio {

// The workspace's runs, and their queue. The folders are the only record of either. Safe for several threads.
class Runs {
 public:
  Runs(const Workspace& workspace, const Program& program) : workspace_(workspace), program_(program) {}

  // Newest first.
  std::vector<RunState> states();

  // These throw Refusal if there is no such run.
  std::shared_ptr<Run> find(const std::string& id);
  RunState state(const std::string& id);
  void rename(const std::string& id, const std::string& name);
  void remove(const std::string& id);

  // Those that a killed studio left half done.
  static void finish_removals();

  // Gives each record a name that no other run has, and returns the folder that it would get.
  std::vector<fs::path> place(std::vector<RunRecord>& records);
  std::vector<RunState> add(std::vector<RunRecord> records);

  // Starts the first run of the queue if no other is under way, since each plans with all the free memory.
  void advance_queue(const std::function<void()>& before_start);

  // Keeps runs from being added, renamed, started from the queue or removed.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> hold() { return std::unique_lock(changing_); }

 private:
  using Clock = std::chrono::steady_clock;

  std::vector<std::shared_ptr<Run>> all(bool afresh);

  const Workspace& workspace_;
  const Program& program_;
  std::recursive_mutex changing_;
  std::shared_ptr<Run> awaited_;        // By the queue. Guarded by `changing_`.
  std::atomic<bool> has_queue_ = true;  // Set by every look that finds one.
  std::mutex mutex_;
  std::map<fs::path, std::shared_ptr<Run>> known_;
  Clock::time_point next_scan_;
};

}  // namespace shardtune::studio
