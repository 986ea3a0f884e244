#include "studio/labelling.h"

#include <fstream>

#include "base/json.h"
#include "data/read/data_file.h"
#include "data/text_tools.h"
#include "recipe/list_text.h"
#include "studio/downloads.h"

namespace shardtune::studio {
namespace {

constexpr int64_t kLabelledRowsShown = 10;
constexpr size_t kLongestCellShown = 2000;
constexpr int64_t kUsualAnswerTokens = 256;
constexpr int64_t kMostAnswerTokens = 1 << 20;

Task labelling_task(const RunState& run) { return {run.path, "label"}; }

// The verb reports a row as done once its line is written, so nothing else tells a whole file from a part of one.
bool has_answered_all(const Task& task) {
  const Json progress = task.progress();
  return progress.is_object() && progress.at("label") == "generate" && progress.at("fraction") >= 1;
}

std::string_view labelling_status(const Task& task) {
  if (task.is_alive()) return "working";
  if (task.note().is_null()) return "absent";
  return has_answered_all(task) && task.error().empty() ? "ready" : "failed";
}

// The file's own columns, and then the model's.
Json labelled_row(const Json& line) {
  Json row = line.value("row", Json::object());
  const auto add = [&](const std::string& what, const Json& value) {
    std::string name = "model-labelled " + what;
    for (int number = 2; row.contains(name); ++number) name = fmt::format("model-labelled {} {}", what, number);
    row[name] = value;
  };
  add("answer", line.at("answer"));
  const Json probabilities = line.value("probabilities", Json::object());
  for (const auto& [name, probability] : probabilities.items()) add("probability of " + name, probability);
  if (line.contains("error")) add("note", line.at("error"));
  if (line.value("finish_reason", "") == "length") add("note", "cut off at the longest answer");
  return row;
}

// The file is opened at once, and then read from its start for each call.
RowSource labelled_rows(const RunState& run) {
  const Task task = labelling_task(run);
  if (labelling_status(task) != "ready") throw Refusal(Status::kWrongState, "no file is labelled yet; label one first");
  const auto file = std::make_shared<std::ifstream>(task.result_file());
  return [file](const std::function<bool(const Json&)>& take) {
    file->clear();
    file->seekg(0);
    for (std::string line; std::getline(*file, line) && take(labelled_row(Json::parse(line)));) continue;
  };
}

Json first_labelled_rows(const RunState& run) {
  Json rows = Json::array();
  labelled_rows(run)([&](const Json& row) {
    for (Json& cell : rows.emplace_back(row)) {
      const std::string text = cell.is_string() ? cell.get<std::string>() : to_text(cell);
      if (text.size() > kLongestCellShown)
        cell = text.substr(0, data::utf8_length(text.substr(0, kLongestCellShown))) + "…";
    }
    return std::ssize(rows) < kLabelledRowsShown;
  });
  return rows;
}

}  // namespace

Json describe_labelling(const RunState& run) {
  const Task task = labelling_task(run);
  const std::string_view status = labelling_status(task);
  const Json note = status == "absent" ? Json::object() : task.note();
  const std::string error = status != "failed" ? "" : task.error().empty() ? kVanished : task.error();
  const ErrorCode code = status == "failed" ? task.error_code() : ErrorCode();
  return {{"status", status},
          {"message", text_or_null(error)},
          {"code", text_or_null(code.name)},
          {"cause", text_or_null(code.cause)},
          {"warnings", status == "ready" ? task.warnings() : Words()},
          {"progress", status == "working" ? task.progress() : Json()},
          {"file", field_of(note, "file")},
          {"step", field_of(note, "step")},
          {"rows", status == "ready" ? first_labelled_rows(run) : Json::array()}};
}

void start_labelling(const RunState& run, const Json& body, const Workspace& workspace, const Program& program) {
  refuse_other_fields(body, {"file", "column", "sheet", "max_tokens"});
  const std::string file = text_field(body, "file");
  workspace.require(file, "file");
  if (std::error_code absent; !data::type_of(file) || !fs::is_regular_file(file, absent))
    refuse_field("file", fmt::format("{} in the workspace", data::kTypesInWords));
  if (run.step_of_weights == 0) refuse_state(run, "it has no checkpoint to label with yet");
  const Task task = labelling_task(run);
  if (task.is_alive()) throw Refusal(Status::kWrongState, "a file is being labelled; wait for it, or stop it");

  Words words = {"generate", "./" / run.path, "--with-rows", "--input=" + file};
  const int64_t tokens = integer_field(body, "max_tokens", 1, kMostAnswerTokens).value_or(kUsualAnswerTokens);
  if (run.can_chat()) words.insert(words.end(), {"--max-tokens", std::to_string(tokens)});
  if (const std::string column = text_field(body, "column"); !column.empty())
    words.push_back("data.prompt=" + recipe::list_text(Words{column}));
  if (const std::string sheet = text_field(body, "sheet"); !sheet.empty()) words.push_back("data.sheet=" + sheet);
  std::ranges::move(options_to_load(run), std::back_inserter(words));
  task.forget_result();  // A download that is under way keeps its own file.
  task.start(program, words, {{"file", file}, {"step", run.step_of_weights}});
}

void stop_labelling(const RunState& run) { labelling_task(run).discard(); }

Response labelled_csv(const RunState& run) {
  return {.type = kCsvType, .stream = [rows = labelled_rows(run)](const Sink& sink) { write_csv(rows, sink); }};
}

Response labelled_lines(const RunState& run) {
  const auto stream = [rows = labelled_rows(run)](const Sink& sink) {
    rows([&](const Json& row) { return sink(to_text(row) + "\n"); });
  };
  return {.type = "application/x-ndjson", .stream = stream};
}

}  // namespace shardtune::studio
