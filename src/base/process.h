#pragma once

#include <sys/types.h>

#include <array>
#include <chrono>
#include <csignal>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Every process that shardtune forks is forked here.
namespace shardtune {

// How a process ended: by a signal, or else with a status. Both are 0 if someone else has reaped it.
struct ProcessExit {
  int status = 0;
  int signal = 0;
};

// A copy of this process that runs one function. It outlives neither this object nor the thread that made it.
class ForkedProcess {
 public:
  struct Options {
    std::string name;  // For messages.
    int signal_if_orphaned = SIGKILL;
    std::string_view fix_if_refused = "raise `ulimit -u`";
  };

  // The child exits with 0 when `work` returns, and if it throws, with 1 and the exception's text as its last words.
  // Throws RunError if the system refuses a process.
  ForkedProcess(const Options& options, const std::function<void(const ForkedProcess& self)>& work);
  ForkedProcess(const ForkedProcess&) = delete;
  ForkedProcess& operator=(const ForkedProcess&) = delete;
  ~ForkedProcess();

  // For the child, on any thread. Nothing is unwound or flushed, as the exit handlers and buffers are the parent's.
  [[noreturn]] void exit(int status, std::string_view last_words = "") const;

  // The rest is for the parent.
  pid_t id() const { return id_; }
  std::optional<ProcessExit> poll();
  ProcessExit wait();
  bool has_ended() const { return exit_.has_value(); }  // As far as those two have seen.
  void send(int signal) const;                          // Does nothing once it has ended.

  // Once it has ended. They are cut to 4 KiB.
  std::string last_words() const { return last_words_[0].data(); }

  // "<name> was ended by signal 9 (Killed)", or else "<name>: <last words>".
  std::string describe_failure() const;

 private:
  using LastWords = std::array<char, 4096>;

  std::string name_;
  std::shared_ptr<LastWords[]> last_words_;
  pid_t id_ = 0;
  std::optional<ProcessExit> exit_;
};

// A pipe from a process that is forked later to its parent. Programs that either starts do not inherit it.
class Pipe {
 public:
  Pipe();
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe();

  int reading_end() const { return ends_[0]; }
  int writing_end() const { return ends_[1]; }
  void close_reading_end();
  void close_writing_end();

  // False if nobody reads any more.
  bool write(std::string_view bytes) const;

  // Whether a read would return at once.
  bool is_readable_within(std::chrono::milliseconds time) const;

  // Waits until `bytes` is full. False if all writers have gone first.
  bool read_exactly(std::span<char> bytes) const;

  // What has been written by now, up to a pipe's usual capacity. It does not wait.
  std::string read_available() const;

 private:
  std::array<int, 2> ends_ = {-1, -1};
};

// Runs `program` in a session of its own and as nobody's child, so that it outlives the caller. It has `descriptors`
// as its 0, 1, 2 and so on, and no others. If it cannot be run, `failure` is written to its descriptor 2.
void start_detached(const std::string& program, const std::vector<std::string>& argv,
                    const std::vector<std::string>& environment, std::vector<int> descriptors,
                    std::string_view failure);

// Likewise for a copy of this process that runs `work`, and ends when that returns.
void fork_detached(std::vector<int> descriptors, const std::function<void()>& work);

// Renumbers them from 0, and closes all others. It allocates nothing, and so may follow a fork among threads.
void keep_only_descriptors(std::span<int> descriptors);

// The words as execve takes them, with a null pointer last.
std::vector<char*> as_c_strings(const std::vector<std::string>& words);

}  // namespace shardtune
