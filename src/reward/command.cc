// objective.reward_command: a program that reads a line of JSON for each completion, and prints its reward.
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>

#include "base/environment.h"
#include "base/log.h"
#include "data/text_tools.h"
#include "reward/program.h"

namespace shardtune::reward {
namespace {

bool is_plain_file(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_regular_file(path, unreadable);
}

bool is_executable(const fs::path& path) { return is_plain_file(path) && access(path.c_str(), X_OK) == 0; }

bool is_on_path(const std::string& program) {
  if (program.find('/') != std::string::npos) return is_executable(program);
  const std::vector<std::string> folders = absl::StrSplit(environment_variable("PATH").value_or("/bin:/usr/bin"), ':');
  return std::ranges::any_of(folders, [&](const fs::path& folder) { return is_executable(folder / program); });
}

// One text is a line for the shell, unless it is a file's name, which may have spaces.
bool is_shell_line(const std::vector<std::string>& command) {
  return command.size() == 1 && !is_plain_file(command[0]);
}

// The shell also runs a script that has no #! line.
std::vector<std::string> shell_arguments(std::vector<std::string> command) {
  if (is_shell_line(command)) return {"/bin/sh", "-c", command[0]};
  if (!is_on_path(command[0])) command[0] = fs::absolute(command[0]);
  command.insert(command.begin(), {"/bin/sh", "-c", "exec \"$@\"", "sh"});
  return command;
}

std::string_view fix_for(Program::Trouble::Kind kind) {
  if (kind == Program::Trouble::Kind::kEnded) return "mend the program, which must go on until its input ends";
  if (kind == Program::Trouble::Kind::kSilent)
    return "have the program end and flush each line that it prints, or raise objective.reward_timeout";
  return "have the program print one line with a number or null for each that it reads, and all else to standard error";
}

class CommandSource final : public Source {
 public:
  CommandSource(Slot slot, const objective::RewardOptions& options)
      : slot_(std::move(slot)),
        timeout_ms_(options.timeout_ms),
        program_(shell_arguments(options.command), "correct objective.reward_command") {}

  void score(std::span<PromptGroup* const> groups, const std::stop_token& ending) override {
    for (PromptGroup* group : groups) {
      if (ending.stop_requested()) return;
      try {
        ask(*group, ending);
      } catch (const Program::Trouble& trouble) {
        group->fail(slot_.name, trouble.what(), fix_for(trouble.kind));
      }
    }
  }

 private:
  void ask(PromptGroup& group, const std::stop_token& ending) {
    std::string lines;
    for (const Completion& completion : group.completions) {
      lines += json_line({{"prompt", group.prompt.prompt},
                          {"completion", completion.text},
                          {"completion_ids", completion.ids},
                          {"row", group.prompt.row}});
    }
    Patience patience(timeout_ms_, ending);
    size_t answered = 0;
    program_.exchange(lines, patience, [&](std::string_view line) {
      const bool declines = data::trimmed(line) == "null";
      double value = 0;
      if (!declines && !absl::SimpleAtod(line, &value))
        throw Program::Trouble(Program::Trouble::Kind::kTalkative, fmt::format("printed {}", data::excerpt(line)));
      group.set(slot_, answered++, declines ? std::nullopt : std::optional(value));
    });
  }

  Slot slot_;
  int64_t timeout_ms_;
  Program program_;
};

}  // namespace

void check_command(const std::vector<std::string>& command) {
  if (command.empty()) throw InputError("the reward 'command' needs a program; set objective.reward_command");
  std::string program = command[0];
  if (is_shell_line(command)) {
    program = program.substr(0, program.find_first_of(" \t"));
    const bool needs_shell = command[0].find_first_of("|&;\n") != std::string::npos ||
                             program.find_first_of("<>($`\\\"'*?[~=") != std::string::npos;
    if (needs_shell || program.empty() || program == "exec" || program == ".") return;
  }
  if (is_on_path(program) || (!is_shell_line(command) && is_executable(program))) return;
  if (!is_plain_file(program))
    throw InputError("objective.reward_command: there is no program {}; correct its name, or PATH", program);
  if (is_executable(program)) throw InputError("objective.reward_command: {0} is not on PATH; write ./{0}", program);
  throw InputError("objective.reward_command: {0} is not executable; name what runs it, as in \"python3 {0}\"",
                   program);
}

std::unique_ptr<Source> command_source(Slot slot, const objective::RewardOptions& options) {
  log::info("rewards come from the command {:?}", fmt::to_string(fmt::join(options.command, " ")));
  return std::make_unique<CommandSource>(std::move(slot), options);
}

}  // namespace shardtune::reward
