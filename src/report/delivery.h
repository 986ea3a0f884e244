#pragma once

#include <array>
#include <atomic>
#include <climits>
#include <cstdint>
#include <string>

#include "base/process.h"
#include "recipe/report_options.h"
#include "report/tracker.h"

namespace shardtune::report {

// How a command finds its run.
enum class Start : uint8_t { kFromStepOne, kResumed, kAlreadyFinished };

// All that a run tells the processes that report it. It lies in shared memory, so that the run never waits for them.
struct RunNews {
  std::atomic<bool> is_claimed = false;  // By the one process that writes the next two.
  std::array<char, PATH_MAX> folder{};
  Start start = Start::kFromStepOne;
  std::atomic<bool> has_started = false;
  Ending ending = Ending::kFailed;
  std::atomic<bool> has_ended = false;
  bool has_local_replicas = false;  // Then `folder` is one replica's, beside the others'.
  pid_t parent = 0;
};

// "MLflow" for mlflow.
std::string title_of(const std::string& tracker);

// The whole life of the forked process `self`, which brings one tracker's record up to date every few seconds, until
// the run has ended or its parent has died. It exits with 1 and the cause as its last words if the record lacks
// something that another try could send.
[[noreturn]] void deliver(const std::string& tracker, const recipe::ReportOptions& options, const RunNews& news,
                          const ForkedProcess& self);

}  // namespace shardtune::report
