#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "reward/rewards.h"
#include "reward/settings.h"

// What the kinds of reward have in common. Each source has a thread, and computes one or more of a run's rewards.
namespace shardtune::reward {

// One reward of a run.
struct Slot {
  Entry entry;
  std::string name;
  size_t index;  // Into a Score's values.
};

struct TrainerState {
  int64_t steps_done = 0;
  int64_t steps = 0;
  double epochs_done = 0;
};

// The completions of one prompt, and what the sources have found so far. Several write to it at once.
class PromptGroup {
 public:
  PromptGroup(data::Prompt asked, std::vector<Completion> written, const TrainerState& when, size_t rewards);

  // Throws Failed unless the value is finite.
  void set(const Slot& slot, size_t completion, std::optional<double> value);
  void note(size_t completion, const std::string& name, const Json& value);
  void log(const std::string& name, double value);
  // The completion gets no total, since a reward that was due is missing.
  void withhold(size_t completion, const std::string& why);

  // Throws Failed, as "<the row's place>: the reward <reward> <cause>; <fix>".
  [[noreturn]] void fail(std::string_view reward, std::string_view cause, std::string_view fix) const;

  // The rest is for when all sources are done.
  std::vector<Score> scores(std::span<const double> weights) const;
  const std::multimap<std::string, double>& logged() const { return logged_; }
  const std::map<size_t, std::string>& withheld() const { return withheld_; }

  const data::Prompt prompt;
  const std::vector<Completion> completions;
  const TrainerState state;

 private:
  std::mutex mutex_;
  std::vector<std::vector<std::optional<double>>> values_;  // [completion][reward]
  std::vector<std::map<std::string, Json>> notes_;
  std::multimap<std::string, double> logged_;
  std::map<size_t, std::string> withheld_;
};

class Source {
 public:
  virtual ~Source() = default;

  // Scores all the groups that are waiting, or throws Failed. Once `ending` is requested, it soon returns or throws.
  virtual void score(std::span<PromptGroup* const> groups, const std::stop_token& ending) = 0;
};

// How long to wait for a reward. Time during which this process is suspended does not count, if it is asked often.
class Patience {
 public:
  Patience(int64_t milliseconds, std::stop_token ending) : whole_(milliseconds), ending_(std::move(ending)) {}

  bool lasts();
  void renew() { used_ = {}; }
  double seconds() const { return std::chrono::duration<double>(whole_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  std::chrono::milliseconds whole_;
  std::stop_token ending_;
  Clock::duration used_{};
  Clock::time_point asked_at_ = Clock::now();
};

// The value on one line, with U+FFFD for bytes that are not UTF-8.
std::string json_line(const Json& value);

// All throw InputError for settings that cannot work.
std::unique_ptr<Source> built_in_source(std::vector<Slot> slots, const objective::ObjectiveOptions& objective);
std::unique_ptr<Source> judge_source(Slot slot, const recipe::EvalOptions& options);
std::unique_ptr<Source> command_source(Slot slot, const objective::RewardOptions& options);
std::unique_ptr<Source> passed_functions_source(std::vector<Slot> slots, const objective::RewardOptions& options);
std::unique_ptr<Source> imported_functions_source(const std::vector<Slot>& slots,
                                                  const objective::ObjectiveOptions& objective);

// Throws InputError if it is plain without running it that the command cannot start.
void check_command(const std::vector<std::string>& command);

// The text of python/shardtune/_reward_calls.py.
extern const std::string_view kFunctionServer;

}  // namespace shardtune::reward
