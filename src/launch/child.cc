#include "launch/child.h"

#include <csignal>
#include <exception>
#include <utility>

#include "base/log.h"
#include "base/sudden_exit.h"
#include "comm/heartbeat.h"
#include "launch/process_limits.h"
#include "launch/regroup.h"
#include "ops/gpu.h"

namespace shardtune::launch {
namespace {

[[noreturn]] void exit_for(const std::exception_ptr& thrown, const ForkedProcess& self) {
  using enum Child::Ending;
  const auto status_of = [](Child::Ending ending) { return static_cast<int>(ending); };
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted& error) {
    self.exit(status_of(kInterrupted), error.what());
  } catch (const Regroup& error) {
    self.exit(status_of(kRegroup), error.what());
  } catch (const Stopped& error) {
    self.exit(status_of(kStopped), error.what());
  } catch (const comm::PeerFailed& error) {
    self.exit(status_of(kPeerFailed), error.what());
  } catch (const comm::PeerLost& error) {
    self.exit(status_of(kPeerLost), error.what());
  } catch (const ProcessLost& error) {
    self.exit(status_of(kChildLost), error.what());
  } catch (const ops::GpuFault& error) {
    self.exit(status_of(kChildLost), error.what());
  } catch (const InputError& error) {
    self.exit(status_of(kBadInput), error.what());
  } catch (const std::exception& error) {
    self.exit(status_of(kFailure), explain(error));
  }
}

ForkedProcess fork_child(std::string name, const std::function<void()>& work) {
  // If whoever started us ignores this signal, the child's status would be thrown away.
  std::signal(SIGCHLD, SIG_DFL);
  const auto run = [&](const ForkedProcess& self) {
    report_sudden_exit_with([&self](const std::exception_ptr& thrown) { exit_for(thrown, self); });
    try {
      work();
    } catch (const std::exception&) {
      exit_for(std::current_exception(), self);
    }
  };
  return {{.name = std::move(name), .fix_if_refused = "lower --nproc, or raise `ulimit -u`"}, run};
}

}  // namespace

Child::Child(std::string name, const std::function<void()>& work) : process_(fork_child(std::move(name), work)) {}

Child::Ending Child::poll() {
  const std::optional<ProcessExit> exit = process_.poll();
  if (!exit) return Ending::kNotYet;
  signal_ = exit->signal;
  if (signal_ != 0) return ending_ = Ending::kSignal;
  const bool is_ours = exit->status < static_cast<int>(Ending::kSignal);
  return ending_ = is_ours ? static_cast<Ending>(exit->status) : Ending::kFailure;
}

void Child::report() const {
  // It may have died with its progress bar on the screen.
  log::status("");
  if (ending_ == Ending::kInterrupted) throw Interrupted("{}", process_.last_words());
  if (ending_ == Ending::kRegroup) throw Regroup("{}", process_.last_words());
  if (ending_ == Ending::kStopped) throw Stopped("{}", process_.last_words());
  if (ending_ == Ending::kBadInput) throw InputError("{}", process_.last_words());
  if (ending_ == Ending::kPeerFailed) throw RunError("{}", process_.last_words());
  if (ending_ == Ending::kFailure) throw RunError("{}", failure());
  if (ending_ == Ending::kPeerLost) throw LossElsewhere("{}", failure());
  throw ProcessLost("{}{}", failure(),
                    signal_ == SIGKILL ? "; if the system ran out of memory, lower parallel.memory_limit" : "");
}

}  // namespace shardtune::launch
