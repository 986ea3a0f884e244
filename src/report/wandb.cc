// W&B has one row for each step, takes rows only in rising order, and cannot add to one later.
#include "report/wandb.h"

#include <absl/strings/str_replace.h>

#include <array>
#include <reproc++/reproc.hpp>

#include "base/environment.h"
#include "hub/http.h"
#include "recipe/schema.h"

namespace shardtune::report {
namespace {

// Reads the script from its input. The working folder is taken off the path, since `wandb` there is not the client.
constexpr const char* kBootstrap =
    "import sys; sys.path[:] = filter(None, sys.path); import json; exec(json.loads(sys.stdin.readline()))";
constexpr size_t kRowsAtOnce = 500;
// By Ending. The client itself ends with 255 on Ctrl-C.
constexpr std::array kExitCodes = {0, 255, 1};

// wandb_client.py in a process of its own, which answers each line of JSON with one.
class WandbClient {
 public:
  WandbClient() : python_(environment_variable("SHARDTUNE_PYTHON").value_or("python3")) {
    reproc::options options;
    options.redirect.err.type = reproc::redirect::discard;
    options.stop.first = {reproc::stop::kill, reproc::infinite};
    if (const std::error_code error = process_.start(std::vector<std::string>{python_, "-c", kBootstrap}, options)) {
      throw InputError("cannot run {}: {}; set SHARDTUNE_PYTHON to a Python that has wandb", python_, error.message());
    }
  }

  Json ask(const Json& request) {
    write(request.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
    const Json answer = Json::parse(read_line(), nullptr, /*allow_exceptions=*/false);
    if (!answer.is_object()) throw RunError("{} did not run W&B's client to its end", python_);
    if (!answer.contains("error")) return answer;
    std::string error = without_credentials(answer["error"].get<std::string>());
    if (const std::optional<std::string> key = environment_variable("WANDB_API_KEY"))
      absl::StrReplaceAll({{*key, "***"}}, &error);
    if (answer.value("is_lasting", false)) throw InputError("{}", error);
    throw RunError("{}", error);
  }

 private:
  // If it has died, reading shows that.
  void write(std::string_view text) {
    while (!text.empty()) {
      const auto [count, error] = process_.write(reinterpret_cast<const uint8_t*>(text.data()), text.size());
      if (error) return;
      text.remove_prefix(count);
    }
  }

  // Empty if it has died. What comes before the answer was printed while Python started.
  std::string read_line() {
    std::string text;
    while (!text.ends_with("}\n")) {
      std::array<uint8_t, 4096> piece{};
      const auto [count, error] = process_.read(reproc::stream::out, piece.data(), piece.size());
      if (error) return "";
      text.append(piece.begin(), piece.begin() + count);
    }
    text.pop_back();
    return text.substr(text.rfind('\n') + 1);
  }

  std::string python_;
  reproc::process process_;
};

// In sections, and with numbers as numbers, so that runs can be sorted and plotted by them.
Json config_of(const Record& record) {
  Json config = Json::object();
  for (const auto& [name, text] : record.settings()) {
    const recipe::Key* key = recipe::find_key(name);
    if (key == nullptr) continue;
    const Json parsed = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    Json& section = key->section().empty() ? config : config[std::string(key->section())];
    section[std::string(key->leaf())] = key->type == recipe::Type::kText || parsed.is_discarded() ? Json(text) : parsed;
  }
  return config;
}

class Wandb final : public Tracker {
 public:
  Wandb(const recipe::ReportOptions& options, AllowTime allow_time)
      : options_(options), allow_time_(std::move(allow_time)) {
    allow_time_(kLongestWait);  // Loading the client is this host's work, and no sign of a server that is down.
    const std::string mode = client_.ask(kWandbClient).at("mode");
    is_disabled_ = mode == "disabled";
    is_offline_ = mode == "offline" || options.wandb_offline;
  }

  std::optional<std::string> open(Record& record, bool /*is_running*/) override {
    if (is_disabled_) return std::nullopt;
    record_ = &record;
    const auto noted_or = [&](const char* name, const std::string& otherwise) {
      return record.noted(name).empty() ? otherwise : record.noted(name);
    };
    const Json opened = ask({{"do", "open"},
                             {"run_id", noted_or("run_id", environment_variable("WANDB_RUN_ID").value_or(record.id()))},
                             {"project", noted_or("project", options_.project)},
                             {"entity", noted_or("entity", options_.wandb_entity)},
                             {"name", options_.name},
                             {"folder_name", record.folder_name()},
                             {"is_offline", is_offline_},
                             {"offline_folder", record.noted("offline_folder")},
                             {"config", config_of(record)}});
    for (const auto& [name, value] : opened.at("notes").items()) record.note(name, value);
    next_step_ = opened.at("next_step");
    return without_credentials(opened.at("place").get<std::string>());
  }

  void send(const Curves& curves, std::optional<Ending> ending) override {
    Json rows = Json::array();
    const auto send_rows = [&] {
      if (!rows.empty()) ask({{"do", "log"}, {"rows", std::exchange(rows, Json::array())}});
    };
    for (const auto& [number, step] : curves.from(next_step_)) {
      if (number == curves.last_step() && (!ending || awaits_validation(curves, step, *ending))) break;
      Json figures = figures_of(step, /*of_result=*/false);
      figures["_timestamp"] = static_cast<double>(step.time_ms) / 1000;
      rows.push_back({{"step", number}, {"figures", figures}});
      next_step_ = number + 1;
      if (rows.size() == kRowsAtOnce) send_rows();
    }
    send_rows();
    if (!ending) return;
    Json summary = Json::object();
    if (const std::optional<int64_t> result = curves.result_step()) {
      for (const auto& [number, step] : curves.from(*result) | std::views::take(1))
        summary = figures_of(step, /*of_result=*/true);
    }
    // Finishing is several exchanges with the server, of which we see none.
    ask({{"do", "finish"}, {"summary", summary}, {"exit_code", kExitCodes.at(static_cast<size_t>(*ending))}},
        2 * kPatience);
  }

 private:
  Json ask(const Json& request, std::chrono::seconds patience = kPatience) {
    allow_time_(is_offline_ ? kLongestWait : patience);
    return client_.ask(request);
  }

  // The result may be an earlier step, whose row is closed, so its figures go into the run's summary.
  static Json figures_of(const LoggedStep& step, bool of_result) {
    Json figures = Json::object();
    for (const auto& [name, value] : step.figures()) {
      if (name.starts_with("result/") == of_result) figures[name] = value;
    }
    return figures;
  }

  // Whether the run ended in the middle of validating its last step. That row is left to the run that continues it.
  bool awaits_validation(const Curves& curves, const LoggedStep& last, Ending ending) const {
    if (is_offline_ || ending == Ending::kFinished || !curves.has_validations() || !last.validated.empty())
      return false;
    const int64_t every = hub::leading_number(record_->settings().at("train.eval_every")).value_or(0);
    return curves.last_step() == record_->steps() || (every > 0 && curves.last_step() % every == 0);
  }

  const recipe::ReportOptions options_;
  const AllowTime allow_time_;
  WandbClient client_;
  const Record* record_ = nullptr;
  bool is_disabled_ = false;
  bool is_offline_ = false;
  int64_t next_step_ = 0;
};

}  // namespace

std::unique_ptr<Tracker> make_wandb(const recipe::ReportOptions& options, const AllowTime& allow_time) {
  return std::make_unique<Wandb>(options, allow_time);
}

}  // namespace shardtune::report
