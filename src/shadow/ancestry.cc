#include "shadow/ancestry.h"

#include <fmt/format.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <string>

namespace shardtune::shadow {
namespace {

bool is_elastic_worker(pid_t id) {
  std::ifstream environment(fmt::format("/proc/{}/environ", id));
  for (std::string variable; std::getline(environment, variable, '\0');) {
    if (variable.starts_with("TORCHELASTIC_RESTART_COUNT=")) return true;
  }
  return false;
}

}  // namespace

std::optional<Process> Process::of(pid_t id) {
  constexpr int kFieldsBeforeStart = 17;
  std::ifstream file(fmt::format("/proc/{}/stat", id));
  std::string text;
  std::getline(file, text, '\0');
  // The name, in brackets, may hold anything.
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  char state = 0;
  Process process{id};
  fields >> state >> process.parent;
  for (int i = 0; i < kFieldsBeforeStart; ++i) fields >> text;
  fields >> process.start;
  return fields && state != 'Z' ? std::optional(process) : std::nullopt;
}

bool Process::is_alive() const {
  const std::optional<Process> now = of(id);
  return now && now->start == start;
}

bool Process::is_or_started(pid_t other) const {
  for (std::optional<Process> process = of(other); process; process = of(process->parent)) {
    if (process->id == id) return process->start == start;
  }
  return false;
}

std::optional<Process> elastic_agent() {
  std::optional<Process> process = Process::of(getppid());
  while (process && is_elastic_worker(process->id)) process = Process::of(process->parent);
  return process;
}

}  // namespace shardtune::shadow
