#include "report/curves.h"

#include <absl/strings/str_split.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "run/run_folder.h"

namespace shardtune::report {
namespace {

void add_numbers(Figures& figures, std::string_view section, const std::string& line) {
  if (line.empty()) return;
  const Json values = Json::parse(line);
  for (const auto& [name, value] : values.items()) {
    if (value.is_number() && name != "step") figures[fmt::format("{}/{}", section, name)] = value;
  }
}

}  // namespace

Figures LoggedStep::figures() const {
  Figures all;
  add_numbers(all, "train", trained);
  // The last step may be scored only as it is saved.
  add_numbers(all, "eval", validated.empty() ? result : validated);
  add_numbers(all, "result", result);
  return all;
}

void Curves::update(const std::vector<fs::path>& folders) {
  const auto read_all = [&] {
    for (const fs::path& folder : folders) {
      read(folder / run::RunFolder::kMetricsFile, /*is_training=*/true);
      read(folder / run::RunFolder::kEvalFile, /*is_training=*/false);
    }
  };
  read_all();
  last_step_ = last_read_;
  // The lines before that step were written before it, but perhaps into a log that had just been read.
  read_all();
}

std::ranges::subrange<Curves::Steps::const_iterator> Curves::from(int64_t first) const {
  return {steps_.lower_bound(std::min(first, last_step_ + 1)), steps_.upper_bound(last_step_)};
}

void Curves::read(const fs::path& log, bool is_training) {
  Tail& tail = tails_[log];
  struct stat named{};
  struct stat held{};
  if (stat(log.c_str(), &named) != 0) return;
  if (!tail.file || fstat(tail.file->descriptor(), &held) != 0 || held.st_ino != named.st_ino)
    tail = {.file = std::make_unique<File>(log, File::Mode::kRead)};
  std::string text(std::max<int64_t>(tail.file->size() - tail.offset, 0), '\0');
  tail.file->read_at(tail.offset, std::as_writable_bytes(std::span(text)));
  text.resize(text.rfind('\n') + 1);  // Without a line that is still being written.
  tail.offset += std::ssize(text);

  // The logs have no times. The last line is as old as the file, and each before it older by a step's seconds.
  int64_t time_ms = named.st_mtim.tv_sec * 1000 + named.st_mtim.tv_nsec / 1'000'000;
  const std::vector<std::string_view> lines = absl::StrSplit(text, '\n', absl::SkipEmpty());
  for (const std::string_view line : std::views::reverse(lines)) {
    const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!entry.contains("step") || !entry["step"].is_number_unsigned()) continue;
    const int64_t number = entry["step"];
    const bool is_result = entry.contains("result");
    LoggedStep& step = steps_.try_emplace(number, LoggedStep{.time_ms = time_ms}).first->second;
    std::string& kept = is_training ? step.trained : is_result ? step.result : step.validated;
    if (kept.empty()) kept = line;
    if (entry.contains("seconds") && entry["seconds"].is_number())
      time_ms -= std::llround(1000 * entry["seconds"].get<double>());
    if (is_training) last_read_ = std::max(last_read_, number);
    if (is_result) result_step_ = number;
    has_validations_ = has_validations_ || !is_training;
  }
  // The validation before step 1 may be read along with much later ones.
  if (steps_.contains(0) && steps_.contains(1)) steps_[0].time_ms = std::min(steps_[0].time_ms, steps_[1].time_ms);
}

}  // namespace shardtune::report
