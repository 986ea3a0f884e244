#include "train/restarts.h"

#include <algorithm>

#include "base/log.h"
#include "base/quantity.h"
#include "base/torch_library.h"
#include "launch/child.h"
#include "launch/elastic_agent.h"
#include "launch/launcher.h"
#include "launch/regroup.h"
#include "launch/roll_call.h"
#include "run/predecessor.h"
#include "train/output_watch.h"
#include "train/train.h"

namespace shardtune::training {
namespace {

// Long enough for a busy host or a network that falters, since a rank's loss costs a restart.
constexpr comm::Duration kUsualSilence = std::chrono::minutes(1);

comm::Duration longest_silence(const recipe::FaultToleranceOptions& options, const launch::Launch& launch) {
  if (!options.is_replica()) return comm::Duration(options.timeout_ms.value_or(kUsualSilence.count()));
  // By then the job has gone on without this replica. One that cannot restart may still wake and heal.
  const comm::Duration timeout(options.replica_timeout_ms());
  return launch.max_restarts > 0 ? timeout : std::max(timeout, kUsualSilence);
}

// Whether its folder holds this very run, finished, and not one that it would extend.
bool has_finished(const recipe::Recipe& request) {
  try {
    const run::RunFolder folder(planning::output_folder(request));
    const std::optional<run::Fingerprint>& earlier = folder.earlier();
    if (!earlier || !folder.is_finished() || folder.ended_sooner_than(request.eval)) return false;
    const planning::TrainingInputs inputs =
        planning::TrainingInputs::read(run::with_earlier_choices(request, *earlier), launch::threads_per_rank(1));
    run::Fingerprint now = *earlier;
    now.steps = inputs.training.length.steps;
    now.data = run::digest(inputs.data);
    run::Predecessor{.fingerprint = *earlier}.check_continued_by(inputs.training, now, nullptr, folder);
    return now.steps == earlier->steps;
  } catch (const InputError&) {
    return false;
  }
}

bool has_returned(const launch::Roll& roll, launch::Seat seat) {
  return roll.generation > 1 && roll.newcomers.contains(seat.index);
}

// The generations of one launcher.
class Restarts {
 public:
  Restarts(recipe::Recipe recipe, launch::Launch launch, const Generation& generation)
      : recipe_(std::move(recipe)), launch_(std::move(launch)), generation_(generation) {
    if (launch_.max_restarts > 0) trail_.use();
  }

  // For all of a run's ranks, or for some that another launcher has numbered.
  fs::path run_alone() {
    for (int restarts = 0;;) {
      try {
        return generation_(recipe_, launch_);
      } catch (const launch::ProcessLost& loss) {
        note_loss(loss, restarts, /*shrinks=*/true);
        // The rank that speaks for the run may be the one that is lost.
        log::set_quiet(false);
        log::warn("{}", loss.what());
        log::info("restart {} of {}, on {}", ++restarts, launch_.max_restarts, counted(launch_.ranks, "rank"));
        log::set_quiet(launch_.first_rank != 0);
        launch_.restart_cause = loss.what();
        recipe_ = trail_.follow(for_restart(recipe_));
      } catch (const InputError& error) {
        if (!undo_shrinking(error)) throw;
      }
    }
  }

  fs::path run_with_other_hosts(launch::Seat seat) {
    log::set_quiet(false);
    launch::catch_stop_signals();
    torch_library::load();  // Or a run that takes this host in would wait for that.
    launch::RollCall roll_call(launch_, roll_call_options());
    launch_.roll_call = &roll_call;
    Ending ending;
    for (int restarts = 0; roll_call.attend(launch_, ending.state, ending.error);) {
      const launch::Roll& roll = roll_call.roll();
      announce(roll, std::exchange(restarts, roll.restarts), ending);
      if (roll.generation > 1) recipe_ = for_restart(recipe_);
      try {
        ending = run_generation(roll, seat);
      } catch (const RunError& error) {
        if (!has_returned(roll, seat)) roll_call.leave(State::kFailed, error.what());
        throw;
      }
      recipe_ = trail_.follow(recipe_);
      if (ending.state != State::kFinished) continue;
      roll_call.leave(State::kFinished, "");
      return ending.result;
    }
    log::info("the run has finished without this host");
    return result_folder(recipe_);
  }

 private:
  using State = launch::Standing::State;

  struct Ending {
    State state = State::kReady;
    std::string error;
    fs::path result;
  };

  launch::RollCall::Options roll_call_options() {
    const auto lock_file = [this]() -> std::optional<fs::path> {
      const fs::path output = planning::output_folder(recipe_);
      if (!run::RunFolder::holds_run(output)) return std::nullopt;
      return output / run::RunFolder::kHostsFile;
    };
    // Reading the samples is slow, and only a new run.json can change the answer.
    auto is_over = [this, read_at = fs::file_time_type::min()]() mutable {
      std::error_code absent;
      const auto written_at = fs::last_write_time(planning::output_folder(recipe_) / run::RunFolder::kRunFile, absent);
      return std::exchange(read_at, written_at) != written_at && has_finished(recipe_);
    };
    return {comm::Duration(recipe_.fault_tolerance.give_up_ms), lock_file, is_over};
  }

  Ending run_generation(const launch::Roll& roll, launch::Seat seat) {
    try {
      return {.state = State::kFinished, .result = generation_(recipe_, launch_)};
    } catch (const launch::Regroup&) {
      ranks_before_ = launch_.own_ranks;
      return {};
    } catch (const launch::ProcessLost& loss) {
      const bool is_own = dynamic_cast<const launch::LossElsewhere*>(&loss) == nullptr;
      note_loss(loss, roll.restarts, /*shrinks=*/is_own);
      log::warn("{}", loss.what());
      return {is_own ? State::kLostOwnRank : State::kLostPeer, loss.what()};
    } catch (const InputError& error) {
      // It is not for want of ranks, and the others did well without this host.
      if (roll.newcomers.contains(seat.index) && roll.ranks() >= roll.ranks_before) throw;
      if (!undo_shrinking(error) && !roll.newcomers.empty()) log::warn("{}", error.what());
      return {State::kRefused, error.what()};
    } catch (const launch::Stopped&) {
      throw;
    } catch (const RunError& error) {
      // A host that returns in bad shape must not end the run. An error that is not its own will come again.
      if (roll.newcomers.empty() || roll.newcomers.contains(seat.index)) throw;
      log::warn("{}", error.what());
      return {State::kRefused, error.what()};
    }
  }

  // Throws unless there is to be a restart.
  void note_loss(const launch::ProcessLost& loss, int restarts, bool shrinks) {
    if (launch::stop_requested() || launch_.max_restarts == 0) throw launch::ProcessLost("{}", loss.what());
    if (restarts == launch_.max_restarts)
      throw launch::ProcessLost("after {}, {}", counted(restarts, "restart"), loss.what());
    ranks_before_ = launch_.own_ranks;
    if (shrinks) launch_.shrink(static_cast<int>(recipe_.parallel.replicas.value_or(1)));
  }

  bool undo_shrinking(const InputError& error) {
    if (launch_.own_ranks == ranks_before_) return false;
    log::warn("staying on {}, since on fewer {}", counted(ranks_before_, "rank"), error.what());
    launch_.stay_on(ranks_before_);
    return true;
  }

  void announce(const launch::Roll& roll, int restarts_before, const Ending& ending) const {
    const std::string size =
        fmt::format("{} of {}", counted(roll.ranks(), "rank"), counted(std::ssize(roll.hosts), "host"));
    const bool was_lost = ending.state == State::kLostOwnRank || ending.state == State::kLostPeer;
    if (was_lost && roll.restarts > restarts_before && roll.newcomers.empty()) {
      log::info("restart {} of {}, on {}", roll.restarts, launch_.max_restarts, size);
    } else if (roll.generation > 1 && (ending.state != State::kRefused || !roll.newcomers.empty())) {
      log::info("{}; going on with {}", roll.cause, size);
    }
  }

  recipe::Recipe recipe_;
  launch::Launch launch_;
  const Generation& generation_;
  OutputTrail trail_;
  int ranks_before_ = launch_.own_ranks;  // Its own, before the last restart.
};

}  // namespace

fs::path train_with_restarts(recipe::Recipe recipe, launch::Launch launch, const Generation& generation) {
  if (!launch.longest_silence) launch.longest_silence = longest_silence(recipe.fault_tolerance, launch);
  if (launch.restart_cause.empty()) launch.restart_cause = launch::cause_of_agents_restart();
  if (!launch.restart_cause.empty()) recipe = for_restart(recipe);
  Restarts restarts(recipe, launch, generation);
  try {
    return launch.seat ? restarts.run_with_other_hosts(*launch.seat) : restarts.run_alone();
  } catch (const comm::PeerLost& loss) {
    launch::leave_note_with_agent(loss.what());
    throw;
  }
}

Start agree_on_start(comm::Group& group, const recipe::Recipe& recipe, const launch::Launch& launch) {
  Start start{recipe, launch};
  if (launch.seat) return start;
  // The longest cause says the most.
  const std::vector<size_t> lengths = group.gather(launch.restart_cause.size());
  const auto longest = std::ranges::max_element(lengths);
  if (*longest == 0) return start;
  start.launch.restart_cause = group.broadcast(launch.restart_cause, static_cast<int>(longest - lengths.begin()));
  start.recipe = for_restart(recipe);
  return start;
}

recipe::Recipe for_restart(recipe::Recipe request) {
  if (request.checkpoint.resume == "none") request.checkpoint.resume = "auto";
  return request;
}

}  // namespace shardtune::training
