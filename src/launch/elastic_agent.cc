#include "launch/elastic_agent.h"

#include <fstream>
#include <optional>

#include "base/environment.h"
#include "base/error.h"
#include "base/file.h"

namespace shardtune::launch {
namespace {

std::string failures_so_far() { return environment_variable("TORCHELASTIC_RESTART_COUNT").value_or("0"); }

// The error file is FOLDER/attempt_N/LOCAL_RANK/error.json, of which only FOLDER outlasts a restart. The agent's worker
// may be a script that trains more than one run.
std::optional<fs::path> note_file() {
  const fs::path of_rank = fs::path(environment_variable("TORCHELASTIC_ERROR_FILE").value_or("")).parent_path();
  if (!of_rank.parent_path().filename().string().starts_with("attempt_")) return std::nullopt;
  const size_t command = std::hash<std::string>()(read_file("/proc/self/cmdline"));
  return of_rank.parent_path().parent_path() / fmt::format("shardtune-{:x}-{}", command, of_rank.filename().string());
}

}  // namespace

void leave_note_with_agent(const std::string& loss) {
  if (const std::optional<fs::path> file = note_file()) std::ofstream(*file) << failures_so_far() << '\n' << loss;
}

std::string cause_of_agents_restart() {
  std::ifstream note(note_file().value_or(""));
  std::string failures = "0";
  std::string loss;
  std::getline(note, failures);
  std::getline(note, loss);
  if (!loss.empty()) return "torchrun restarted the ranks after a loss: " + loss;
  if (failures != failures_so_far()) return "torchrun restarted the ranks after one of them had failed";
  return note.is_open() ? "torchrun restarted the ranks as a host came or went" : "";
}

}  // namespace shardtune::launch
