#include "quorum/fault_injector.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>
#include <optional>
#include <ranges>
#include <thread>
#include <vector>

#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"

namespace shardtune::quorum {
namespace {

// `held` is what a `hold` is renamed to while it lasts.
enum Action : uint8_t { kKill, kFreeze, kFail, kDrop, kWipe, kHold, kHeld };
constexpr std::array<std::string_view, 7> kActions = {"kill", "freeze", "fail", "drop", "wipe", "hold", "held"};
constexpr std::array<std::string_view, 13> kPhases = {"load",    "forward",  "backward", "commit", "update",
                                                      "save",    "validate", "result",   "reduce", "vote",
                                                      "verdict", "heal",     "serve"};

struct Fault {
  Action action;
  FaultInjector::Phase phase;
  int64_t step;
  int64_t rank;
};

// -1 unless the text is a whole number.
int64_t number_in(std::string_view text) {
  int64_t number = -1;
  return std::from_chars(text.begin(), text.end(), number).ptr == text.end() ? number : -1;
}

std::optional<Fault> fault_named(std::string_view name) {
  std::vector<std::string_view> parts;
  for (const auto part : std::views::split(name, ':')) parts.emplace_back(part.begin(), part.end());
  if (parts.size() == 3) parts.emplace_back("0");
  if (parts.size() != 4) return std::nullopt;
  const auto* const action = std::ranges::find(kActions, parts[0]);
  const auto* const phase = std::ranges::find(kPhases, parts[1]);
  if (action == kActions.end() || phase == kPhases.end()) return std::nullopt;
  const Fault fault{static_cast<Action>(action - kActions.begin()),
                    static_cast<FaultInjector::Phase>(phase - kPhases.begin()), number_in(parts[2]),
                    number_in(parts[3])};
  const bool has_nothing_to_drop = fault.action == kDrop && fault.phase < FaultInjector::Phase::kReduce;
  if (fault.step < 0 || fault.rank < 0 || has_nothing_to_drop) return std::nullopt;
  return fault;
}

std::string complaint_about(const fs::path& file) {
  return fmt::format(
      "SHARDTUNE_DRILL: {} is no fault; name it ACTION:PHASE:STEP or ACTION:PHASE:STEP:RANK, with an action of {} and "
      "a phase of {} (those before reduce have nothing to drop)",
      file.string(), fmt::join(std::span(kActions).first(kHeld), ", "), fmt::join(kPhases, ", "));
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code gone;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, gone))
    names.push_back(entry.path().filename());
  // A wipe comes before a kill, and a hold before a drop or freeze at the same moment.
  std::ranges::sort(names, std::greater());
  return names;
}

void hold(const fs::path& file) {
  const fs::path held =
      file.parent_path() / file.filename().string().replace(0, kActions[kHold].size(), kActions[kHeld]);
  std::error_code taken;
  fs::rename(file, held, taken);
  while (!taken && fs::exists(held)) std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

}  // namespace

FaultInjector::FaultInjector(int rank) : folder_(environment_variable("SHARDTUNE_DRILL").value_or("")), rank_(rank) {
  if (folder_.empty()) return;
  if (!fs::is_directory(folder_))
    throw InputError("SHARDTUNE_DRILL is {}, which is no folder; make it, or unset the variable", folder_.string());
  for (const std::string& name : names_in(folder_)) {
    if (!fault_named(name)) throw InputError("{}", complaint_about(folder_ / name));
  }
}

bool FaultInjector::reach(Phase phase, int64_t step) {
  if (folder_.empty()) return false;
  bool drops = false;
  for (const std::string& name : names_in(folder_)) {
    const std::optional<Fault> fault = fault_named(name);
    if (!fault) {
      warn_once(name);
      continue;
    }
    const bool is_due = fault->phase == phase && fault->step <= step && fault->rank == rank_;
    if (!is_due || fault->action == kHeld) continue;
    if (fault->action == kHold) hold(folder_ / name);
    // Of replicas that share the folder, the first to get here has the fault.
    if (fault->action == kHold || !fs::remove(folder_ / name)) continue;
    if (fault->action == kWipe && kill_keeper_) kill_keeper_();
    if (fault->action == kKill) std::raise(SIGKILL);
    if (fault->action == kFreeze) std::raise(SIGSTOP);
    if (fault->action == kFail) throw RunError("SHARDTUNE_DRILL has {}", name);
    drops = drops || fault->action == kDrop;
  }
  return drops;
}

void FaultInjector::warn_once(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (warned_of_.insert(name).second) log::warn("{}", complaint_about(folder_ / name));
}

}  // namespace shardtune::quorum
