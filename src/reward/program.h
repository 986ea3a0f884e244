#pragma once

#include <sys/types.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/process.h"
#include "reward/source.h"

namespace shardtune::reward {

// A user's program that answers lines on its standard input with lines on its standard output. It shares this process's
// standard error, and no other descriptor. It is spawned and not forked, so threads and a large heap do no harm. It has
// a process group of its own, which Ctrl-C does not reach, and all in that group end with this object or this process.
class Program {
 public:
  struct Trouble : std::runtime_error {
    enum class Kind { kEnded, kSilent, kTalkative };

    // `cause` has the program as its subject, as in "exited with the status 1".
    Trouble(Kind what, const std::string& cause) : std::runtime_error(cause), kind(what) {}

    Kind kind;
  };

  // Looks `argv[0]` up on PATH. Throws InputError, which ends in `fix`.
  Program(const std::vector<std::string>& argv, std::string_view fix);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  // Closes its input, and gives it a moment to end by itself.
  ~Program();

  // Writes `lines` while it reads as many, each of which renews the patience and goes to `take`. Throws Trouble.
  void exchange(std::string_view lines, Patience& patience, const std::function<void(std::string_view)>& take);

 private:
  bool ends_within(std::chrono::milliseconds time);
  [[noreturn]] void report_end();
  void kill_group() const;

  Pipe input_;
  Pipe output_;
  Pipe lifeline_;
  pid_t guard_ = 0;  // Leads the group, and kills it when the lifeline closes.
  pid_t id_ = 0;
  std::optional<ProcessExit> exit_;
};

}  // namespace shardtune::reward
