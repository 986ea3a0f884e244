#include "studio/exports.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "hub/names.h"
#include "studio/fields.h"

namespace shardtune::studio {
namespace {

constexpr std::array kTasks = {"model", "gguf", "push"};

struct Export {
  const char* status = "absent";
  std::string message;
  Json progress;
  fs::path path;
  std::string url;
};

fs::path folder_for(const RunState& run, const std::string& kind) { return run.path / "exports" / kind; }

fs::path target_of(const RunState& run, const std::string& kind) {
  return kind == "gguf" ? folder_for(run, kind) / "model.gguf" : folder_for(run, kind);
}

bool has_adapter(const RunState& run) { return run.result && run.result->filename() == "adapter"; }

int64_t bytes_at(const fs::path& path) {
  int64_t bytes = size_of(path);
  std::error_code is_a_file;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path, is_a_file)) bytes += size_of(entry);
  return bytes;
}

Export ready_at(const RunState& run, const std::string& kind, const fs::path& path) {
  const std::string file = kind == "gguf" ? "model.gguf" : kind + ".zip";
  return {.status = "ready", .path = path, .url = fmt::format("/api/runs/{}/download/{}", run.id, file)};
}

Export state_of(const RunState& run, const std::string& kind) {
  if (kind == "adapter") {
    if (run.result && has_adapter(run)) return ready_at(run, kind, *run.result);
    return {"unavailable", run.is_lora() ? "the adapter is saved when the run finishes"
                                         : "this run trains all weights, so it has no adapter"};
  }
  const Task task(run.path, kind);
  if (task.is_alive()) return {.status = "working", .progress = task.progress()};
  if (run.step_of_weights == 0) return {"unavailable", "the run has no checkpoint yet; stop it, or wait for one"};
  if (task.note() != run.step_of_weights) {
    return kind == "model" && run.result && !has_adapter(run) ? ready_at(run, kind, *run.result) : Export();
  }
  const std::string result = task.result();
  if (result.empty()) return {"failed", task.error().empty() ? kVanished : task.error()};
  if (kind == "push") return {.status = "ready", .url = result};
  return is_there(target_of(run, kind)) ? ready_at(run, kind, target_of(run, kind)) : Export();
}

void add_type(const Json& body, bool may_quantise, Words& words) {
  Words types = {"auto", "fp32", "bf16", "fp16"};
  if (may_quantise) types.insert(types.end(), {"q8_0", "q4_0"});
  const std::string type = text_field(body, "dtype");
  if (type.empty() || type == "auto") return;
  if (std::ranges::count(types, type) == 0) refuse_field("dtype", fmt::format("one of {}", fmt::join(types, ", ")));
  words.insert(words.end(), {"--dtype", type});
}

Words push_arguments(const RunState& run, const Json& body) {
  refuse_other_fields(body, {"repo", "public", "adapter", "dtype"});
  const std::string repo = text_field(body, "repo");
  if (!hub::is_repo_id(repo)) refuse_field("repo", "owner/name, in letters, digits, dashes, dots and underscores");
  Words words = {"push", "./" / (flag_field(body, "adapter") ? finished_export(run, "adapter") : run.path), repo};
  if (flag_field(body, "public")) words.emplace_back("--public");
  add_type(body, /*may_quantise=*/false, words);
  return words;
}

}  // namespace

Json describe_exports(const RunState& run) {
  Json all;
  for (const char* kind : {"adapter", "model", "gguf", "push"}) {
    const Export one = state_of(run, kind);
    all[kind] = {{"status", one.status},
                 {"message", text_or_null(one.message)},
                 {"progress", one.progress},
                 {"step", run.step_of_weights > 0 ? Json(run.step_of_weights) : Json()},
                 {"bytes", one.path.empty() ? Json() : Json(bytes_at(one.path))},
                 {"path", text_or_null(one.path)},
                 {"url", text_or_null(one.url)}};
  }
  return all;
}

bool is_exporting(const fs::path& run) {
  return std::ranges::any_of(kTasks, [&](const char* kind) { return Task(run, kind).is_alive(); });
}

void start_export(const RunState& run, const std::string& kind, const Json& body, const Program& program) {
  if (std::ranges::count(kTasks, kind) == 0)
    throw Refusal(Status::kNotFound, fmt::format("there is no export {}; use {}", kind, fmt::join(kTasks, ", ")));
  const Export now = state_of(run, kind);
  if (now.status == std::string_view("working")) throw Refusal(Status::kWrongState, "that is under way; wait for it");
  if (run.step_of_weights == 0) throw Refusal(Status::kWrongState, now.message);
  if (kind == "push") return Task(run.path, kind).start(program, push_arguments(run, body), run.step_of_weights);

  refuse_other_fields(body, {"dtype"});
  Words words = {"export", "./" / run.path, "./" / target_of(run, kind)};
  add_type(body, kind == "gguf", words);
  fs::remove_all(folder_for(run, kind));
  create_folder(folder_for(run, kind));
  Task(run.path, kind).start(program, words, run.step_of_weights);
}

fs::path finished_export(const RunState& run, const std::string& kind) {
  const Export now = state_of(run, kind);
  if (!now.path.empty()) return now.path;
  throw Refusal(Status::kWrongState,
                now.message.empty() ? fmt::format("the {} is not ready; export it first", kind) : now.message);
}

}  // namespace shardtune::studio
