#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "comm/group.h"
#include "data/prompt.h"
#include "objective/options.h"
#include "recipe/eval_options.h"

// Gives completions their rewards: built-in ones, a judge's, a program's and those of Python functions.
namespace shardtune::reward {

// A reward crashed, hung, or gave what is no finite number. The message names the reward, the row and the fix.
struct Failed : RunError {
  using RunError::RunError;
};

struct Completion {
  std::string text;          // Without special tokens, and not trimmed.
  std::vector<int32_t> ids;  // With the stop token, if it has one.
};

struct Score {
  // The weighted sum of the values. None if all rewards declined, or if the judge gave no verdict.
  std::optional<double> total;
  std::vector<std::optional<double>> values;  // For each reward, or none where it declined.
  Json notes = Json::object();                // The judge's reply, and what functions gave to `log_extra`.
};

struct Scores {
  std::map<int64_t, std::vector<Score>> groups;  // By id.
  // `reward`, the mean total; each reward's mean under its metric's name; and the means of what functions gave to
  // `log_metric`, as "logged/NAME". A mean of nothing is left out.
  Json means = Json::object();
};

// A run's rewards. Only rank 0 has them, and one thread makes all calls.
class Rewards {
 public:
  // `objective.rewards` has been resolved. Starts the user's programs, and waits until the functions are imported, so
  // it is worth making before the weights are read. Throws InputError.
  Rewards(const objective::ObjectiveOptions& objective, const recipe::EvalOptions& eval);
  // Ends the programs, and what they have started.
  ~Rewards();

  const std::vector<std::string>& names() const;
  const std::vector<double>& weights() const;

  // What functions see as `trainer_state` for the groups that are submitted from now on.
  void set_progress(int64_t steps_done, int64_t steps, double epochs_done);

  // Hands the completions of one prompt to other threads, and returns at once.
  void submit(int64_t id, const data::Prompt& prompt, std::vector<Completion> completions);

  // Waits for the groups that were submitted since the last call. Calls `meanwhile` about ten times a second, and
  // discards them if it throws. Throws Failed, after which the rewards are of no more use.
  Scores collect(const std::function<void()>& meanwhile);

  // Forgets those groups, as when their round of sampling was cut short.
  void discard();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Every rank calls it, and calls `between_passes` equally often. Rank 0 does `work`, and the others follow whenever
// that calls its argument, so that all can stop together while it waits. If it throws Failed, every rank does.
void on_first_rank(comm::Group& group, const std::function<void()>& between_passes,
                   const std::function<void(const std::function<void()>& meanwhile)>& work);

}  // namespace shardtune::reward
