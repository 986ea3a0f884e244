#include "reward/rewards.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <thread>

#include "base/log.h"
#include "reward/source.h"

namespace shardtune::reward {
namespace {

using Groups = std::map<int64_t, std::shared_ptr<PromptGroup>>;

std::vector<std::unique_ptr<Source>> sources_of(const objective::ObjectiveOptions& objective,
                                                const recipe::EvalOptions& eval) {
  const objective::RewardOptions& options = objective.rewards;
  const std::vector<std::string> names = names_of(options);
  std::vector<std::unique_ptr<Source>> sources;
  std::vector<Slot> built_in;
  std::vector<Slot> passed;
  std::vector<Slot> imported;
  for (size_t i = 0; i < names.size(); ++i) {
    const Slot slot{Entry::parse(options.entries[i]), names[i], i};
    const Entry::Kind kind = slot.entry.kind;
    if (kind == Entry::Kind::kJudge) {
      sources.push_back(judge_source(slot, eval));
    } else if (kind == Entry::Kind::kCommand) {
      sources.push_back(command_source(slot, options));
    } else {
      (kind == Entry::Kind::kPassed ? passed : kind == Entry::Kind::kImported ? imported : built_in).push_back(slot);
    }
  }
  if (!built_in.empty()) sources.push_back(built_in_source(built_in, objective));
  if (!passed.empty()) sources.push_back(passed_functions_source(passed, options));
  if (!imported.empty()) sources.push_back(imported_functions_source(imported, objective));
  return sources;
}

class Mean {
 public:
  void add(std::optional<double> value) {
    sum_ += value.value_or(0);
    count_ += value ? 1 : 0;
  }
  void store(Json& means, const std::string& name) const {
    if (count_ > 0) means[name] = sum_ / count_;
  }

 private:
  double sum_ = 0;
  double count_ = 0;
};

// Sums go by the groups' ids, and so do not depend on the order in which they came.
Scores scores_of(const Groups& groups, const std::vector<std::string>& names, std::span<const double> weights) {
  Scores scores;
  Mean total;
  std::vector<Mean> own(names.size());
  std::map<std::string, Mean> logged;
  for (const auto& [id, group] : groups) {
    for (const Score& score : scores.groups[id] = group->scores(weights)) {
      total.add(score.total);
      for (size_t i = 0; i < own.size(); ++i) own[i].add(score.values[i]);
    }
    for (const auto& [name, value] : group->logged()) logged[name].add(value);
  }
  total.store(scores.means, "reward");
  for (size_t i = 0; i < own.size(); ++i) own[i].store(scores.means, metric_of(names[i]));
  for (const auto& [name, mean] : logged) mean.store(scores.means, "logged/" + name);
  return scores;
}

// A judge may slip now and then, but one that gives no verdict at all is broken. Returns how many it left out.
size_t check_verdicts(const Groups& groups, bool warns) {
  size_t completions = 0;
  size_t withheld = 0;
  const PromptGroup* first = nullptr;
  for (const auto& [id, group] : groups) {
    completions += group->completions.size();
    withheld += group->withheld().size();
    if (first == nullptr && withheld > 0) first = group.get();
  }
  if (first == nullptr) return 0;
  const std::string& reply = first->withheld().begin()->second;
  if (withheld == completions) {
    first->fail("judge", fmt::format("got no number after \"SCORE:\" in any reply; the first was {:.200?}", reply),
                "mend eval.judge_prompt, or choose another eval.judge_model");
  }
  if (warns) {
    log::warn("{}: the judge gave no score, but {:.200?}; such completions are left out, and counted in judge_failures",
              first->prompt.place, reply);
  }
  return withheld;
}

}  // namespace

struct Rewards::State {
  struct Lane {
    std::unique_ptr<Source> source;
    std::vector<std::shared_ptr<PromptGroup>> waiting;
    bool is_busy = false;
    std::jthread thread;  // Last, so that it is joined before the source ends.
  };

  void serve(Lane& lane, const std::stop_token& ending) {
    std::unique_lock lock(mutex);
    while (changed.wait(lock, ending, [&] { return !lane.waiting.empty() && failure.empty(); })) {
      const std::vector<std::shared_ptr<PromptGroup>> taken = std::exchange(lane.waiting, {});
      lane.is_busy = true;
      lock.unlock();
      std::vector<PromptGroup*> pointers(taken.size());
      std::ranges::transform(taken, pointers.begin(), [](const auto& group) { return group.get(); });
      std::string trouble;
      try {
        lane.source->score(pointers, ending);
      } catch (const std::exception& error) {
        trouble = error.what();
      }
      lock.lock();
      lane.is_busy = false;
      if (failure.empty()) failure = trouble;
      changed.notify_all();
      if (ending.stop_requested()) return;
    }
  }

  bool is_settled() const {
    return !failure.empty() ||
           std::ranges::none_of(lanes, [](const Lane& lane) { return lane.is_busy || !lane.waiting.empty(); });
  }

  std::vector<std::string> names;
  std::vector<double> weights;
  TrainerState trainer;
  Groups groups;
  bool has_warned = false;

  std::mutex mutex;
  std::condition_variable_any changed;
  std::string failure;
  std::list<Lane> lanes;
};

Rewards::Rewards(const objective::ObjectiveOptions& objective, const recipe::EvalOptions& eval)
    : state_(std::make_unique<State>()) {
  state_->names = names_of(objective.rewards);
  expect(!state_->names.empty(), "resolved rewards");
  state_->weights = objective.rewards.weights;
  state_->weights.resize(state_->names.size(), 1);
  for (std::unique_ptr<Source>& source : sources_of(objective, eval)) {
    State::Lane& lane = state_->lanes.emplace_back();
    lane.source = std::move(source);
    lane.thread = std::jthread([&lane, state = state_.get()](const std::stop_token& end) { state->serve(lane, end); });
  }
}

Rewards::~Rewards() {
  for (State::Lane& lane : state_->lanes) lane.thread.request_stop();
}

const std::vector<std::string>& Rewards::names() const { return state_->names; }

const std::vector<double>& Rewards::weights() const { return state_->weights; }

void Rewards::set_progress(int64_t steps_done, int64_t steps, double epochs_done) {
  state_->trainer = {steps_done, steps, epochs_done};
}

void Rewards::submit(int64_t id, const data::Prompt& prompt, std::vector<Completion> completions) {
  const auto group = std::make_shared<PromptGroup>(prompt, std::move(completions), state_->trainer, names().size());
  state_->groups[id] = group;
  const std::scoped_lock lock(state_->mutex);
  for (State::Lane& lane : state_->lanes) lane.waiting.push_back(group);
  state_->changed.notify_all();
}

Scores Rewards::collect(const std::function<void()>& meanwhile) {
  State& state = *state_;
  const auto failure_once_settled = [&]() -> std::optional<std::string> {
    std::unique_lock lock(state.mutex);
    if (!state.changed.wait_for(lock, std::chrono::milliseconds(100), [&] { return state.is_settled(); })) return {};
    return state.failure;
  };
  try {
    std::optional<std::string> failure;
    while (!(failure = failure_once_settled())) meanwhile();
    if (!failure->empty()) {
      meanwhile();  // A request to stop may be what ended the reward, and is then the one to report.
      throw Failed("{}", *failure);
    }
  } catch (...) {
    discard();
    throw;
  }
  const Groups groups = std::exchange(state.groups, {});
  const size_t withheld = check_verdicts(groups, !state.has_warned);
  Scores scores = scores_of(groups, state.names, state.weights);
  if (withheld > 0) {
    state.has_warned = true;
    scores.means["judge_failures"] = withheld;
  }
  return scores;
}

void Rewards::discard() {
  state_->groups.clear();
  const std::scoped_lock lock(state_->mutex);
  for (State::Lane& lane : state_->lanes) lane.waiting.clear();
}

void on_first_rank(comm::Group& group, const std::function<void()>& between_passes,
                   const std::function<void(const std::function<void()>& meanwhile)>& work) {
  enum class Turn : char { kWaiting, kDone, kFailed };
  if (group.rank() != 0) {
    Turn turn = Turn::kWaiting;
    while ((turn = group.gather(turn).front()) == Turn::kWaiting) between_passes();
    if (turn == Turn::kFailed) throw Failed("{}", group.broadcast(""));
    return;
  }
  try {
    work([&] {
      group.gather(Turn::kWaiting);
      between_passes();
    });
  } catch (const Failed& failure) {
    group.gather(Turn::kFailed);
    group.broadcast(failure.what());
    throw;
  }
  group.gather(Turn::kDone);
}

}  // namespace shardtune::reward
