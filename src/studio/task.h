#pragma once

#include <string>

#include "base/file.h"
#include "base/json_fwd.h"
#include "studio/program.h"

namespace shardtune::studio {

// A verb that outlives the studio. All that is known of it is in its folder, so any later studio knows as much.
class Task {
 public:
  static constexpr std::string_view kStopMark = "stopped by a signal";  // Opens the message of a deliberate stop.

  Task(const fs::path& run, const std::string& name);

  // `note` is the caller's to read back. The log of earlier attempts stays.
  void start(const Program& program, const Words& arguments, const Json& note) const;

  void forget_result() const { fs::remove(result_file()); }

  // Kills it if it is alive, and forgets the attempt. Throws Refusal if it cannot be killed from here.
  void discard() const;

  bool is_alive() const;
  fs::path lock_file() const { return folder_ / "lock"; }
  fs::path log_file() const { return folder_ / "log"; }
  fs::path result_file() const { return folder_ / "result"; }  // Its standard output.

  // These are all of the latest attempt, and empty or null if there is nothing to tell.
  Json note() const;
  Json progress() const;
  std::string last_message() const;
  std::string error() const;
  ErrorCode error_code() const;
  bool was_stopped() const;
  Words warnings() const;
  std::string result() const;

 private:
  std::string messages() const;

  fs::path folder_;
};

// Of any kind, training too.
bool has_live_task(const fs::path& run);

// For a task that ended with neither a result nor an error.
constexpr const char* kVanished = "it was killed, or the machine went down. A lack of memory is the usual cause";

}  // namespace shardtune::studio
