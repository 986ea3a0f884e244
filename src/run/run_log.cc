#include "run/run_log.h"

#include <algorithm>
#include <sstream>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/wrap.h"
#include "launch/free_space.h"
#include "run/run_folder.h"

namespace shardtune::run {

LaterLines::LaterLines(const fs::path& output, int64_t checkpoint_step) : output_(output) {
  const SplitLog metrics = split_log(output / RunFolder::kMetricsFile, checkpoint_step);
  const SplitLog events = split_log(output / RunFolder::kEventsFile, checkpoint_step == 0 ? -1 : checkpoint_step);
  metrics_ = metrics.later;
  evaluations_ = split_log(output / RunFolder::kEvalFile, checkpoint_step).later;
  events_ = events.later;
  bytes_of_earlier_events_ = events.earlier.size();
}

void LaterLines::put_back() const {
  const auto insert = [&](const char* name, const std::string& lines, size_t place) {
    if (lines.empty()) return;
    std::string log = read_file(output_ / name);
    write_file_atomically(output_ / name, log.insert(std::min(place, log.size()), lines));
  };
  insert(RunFolder::kMetricsFile, metrics_, std::string::npos);
  insert(RunFolder::kEvalFile, evaluations_, std::string::npos);
  insert(RunFolder::kEventsFile, events_, bytes_of_earlier_events_);
}

void LaterLines::add_to(const TensorBoardFile& events) const {
  for (const auto& [section, log] : {std::pair{"train", &metrics_}, {"eval", &evaluations_}}) {
    std::istringstream lines(*log);
    for (std::string text; std::getline(lines, text);) {
      const Json line = Json::parse(text);
      events.add(section, line.value("step", int64_t{0}), line);
    }
  }
}

RunLog::RunLog(bool writes, const fs::path& output, int64_t steps, int64_t done, const planning::Footprint& planned)
    : output_(output), steps_(steps), planned_bytes_(planned.peak_host_bytes() - planned.shadow_on_host) {
  if (!writes) return;
  open();
  tensorboard_.emplace(output, done == 0 ? 0 : done + 1);
}

void RunLog::open() {
  metrics_.emplace(output_ / RunFolder::kMetricsFile, File::Mode::kUpdate);
  evaluations_.emplace(output_ / RunFolder::kEvalFile, File::Mode::kUpdate);
  events_.emplace(output_ / RunFolder::kEventsFile, File::Mode::kUpdate);
  memory_.emplace(output_ / RunFolder::kMemoryFile, File::Mode::kUpdate);
  logged_peak_bytes_ = 0;
}

// Apart from the metrics, which are the same whenever the run is repeated.
void RunLog::note_memory(int64_t step) {
  const int64_t peak = memory_ ? launch::peak_resident_bytes() : 0;
  if (peak <= logged_peak_bytes_ + logged_peak_bytes_ / 200) return;
  logged_peak_bytes_ = peak;
  add(memory_, {{"step", step}, {"peak_bytes", peak}, {"planned_bytes", planned_bytes_}});
}

void RunLog::begin_steps(int64_t done) {
  progress_.emplace("train", steps_, done);
  last_line_ = Clock::now();
}

void RunLog::put_back(const LaterLines& lines) const {
  if (!tensorboard_) return;
  lines.put_back();
  lines.add_to(*tensorboard_);
}

void RunLog::jump_to(int64_t step) {
  if (metrics_) {
    RunFolder::rewind_logs(output_, step);
    open();
  }
  if (tensorboard_) tensorboard_->purge_from(step + 1);
  progress_.emplace("train", steps_, step);
}

Json RunLog::line_for(int64_t step, const step::Totals& totals, double rate) const {
  return {{"step", step},
          {"loss", totals.loss},
          {"grad_norm", totals.grad_norm},
          {"lr", rate},
          {"samples", totals.samples},
          {"tokens", totals.tokens},
          {"trained_tokens", totals.trained_tokens},
          {"seconds", std::chrono::duration<double>(Clock::now() - last_line_).count()}};
}

Json RunLog::stepped(Json line, bool is_late) {
  const Clock::time_point now = Clock::now();
  if (!is_late) line["seconds"] = std::chrono::duration<double>(now - std::exchange(last_line_, now)).count();
  const int64_t step = line.at("step");
  if (tensorboard_) tensorboard_->add("train", step, line);
  add(metrics_, line);
  note_memory(step);
  // The speed shown is that of the last ten steps or so.
  recent_tokens_ = 0.9 * recent_tokens_ + line.at("tokens").get<double>();
  recent_seconds_ = 0.9 * recent_seconds_ + line.at("seconds").get<double>();
  if (!progress_) return line;
  // GRPO's loss stays near 0, however well it learns.
  const char* const shown = line.contains("reward") ? "reward" : "loss";
  progress_->update(step, fmt::format("step {}/{}  {} {:.4f}  {} tokens/s", step, steps_, shown, line.value(shown, 0.0),
                                      format_count(std::llround(recent_tokens_ / recent_seconds_))));
  return line;
}

void RunLog::sampled(int64_t step, const std::string& completions) const {
  if (!metrics_ || completions.empty()) return;
  const fs::path file = RunFolder::completions_of(output_, step);
  create_folder(file.parent_path());
  write_file_atomically(file, completions);
}

Json RunLog::validated(int64_t step, const Json& scores, const std::string& summary) const {
  Json line = {{"step", step}};
  line.update(scores);
  if (tensorboard_) tensorboard_->add("eval", step, line);
  add(evaluations_, line);
  log::summary("validation {} {}", summary, step == 0 ? "before training" : fmt::format("after step {}", step));
  return line;
}

Json RunLog::validated_result(int64_t step, const Json& scores, const std::string& summary) const {
  Json line = {{"step", step}};
  line.update(scores);
  if (tensorboard_ && !has_validated(step)) tensorboard_->add("eval", step, line);
  line["result"] = true;
  add(evaluations_, line);
  log::summary("validation {} after step {}, as saved", summary, step);
  return line;
}

bool RunLog::has_validated(int64_t step) const {
  if (!evaluations_) return false;
  std::string lines(evaluations_->size(), '\0');
  evaluations_->read_at(0, std::as_writable_bytes(std::span(lines)));
  return lines.find(fmt::format("{{\"step\":{},", step)) != std::string::npos;
}

int64_t RunLog::validations_since(int64_t step, const std::string& metric) const {
  if (!evaluations_) return 0;
  int64_t count = 0;
  std::istringstream lines(split_log(output_ / RunFolder::kEvalFile, step).later);
  for (std::string line; std::getline(lines, line);) count += Json::parse(line).contains(metric) ? 1 : 0;
  return count;
}

void RunLog::event_with(const char* name, int64_t step, const Json& details) const {
  Json line = {{"event", name}, {"step", step}};
  line.update(details);
  add(events_, line);
}

void RunLog::event(const char* name, int64_t step, const fs::path& path) const {
  event_with(name, step, path.empty() ? Json::object() : Json{{"path", path.string()}});
}

void RunLog::finished(int64_t last_step, const Json& traffic) const {
  Json details = {{"planned_bytes", planned_bytes_}, {"peak_bytes", launch::peak_resident_bytes()}};
  details.update(traffic);
  event_with("finish", last_step, details);
}

Json RunLog::describe(const shard::Traffic& traffic) {
  return {{"collectives", traffic.collectives.load()},
          {"gather_bytes", traffic.gather_bytes.load()},
          {"reduce_bytes", traffic.reduce_bytes.load()},
          {"averaged_elements", traffic.averaged_elements.load()},
          {"overlapped_transfers", traffic.overlapped_transfers.load()},
          {"unfused_bytes", traffic.unfused_bytes.load()},
          {"host_bytes", traffic.host_bytes.load()},
          {"disk_read_bytes", traffic.disk_read_bytes.load()},
          {"disk_written_bytes", traffic.disk_written_bytes.load()}};
}

void RunLog::sync() const {
  for (const std::optional<File>* file : {&metrics_, &evaluations_, &events_}) {
    if (*file) (*file)->sync();
  }
  if (tensorboard_) tensorboard_->sync();
}

void RunLog::add(const std::optional<File>& file, const Json& line) {
  if (file) file->append(line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace shardtune::run
