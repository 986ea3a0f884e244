#include "studio/exports.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "base/error.h"
#include "base/spelling.h"
#include "hub/names.h"
#include "run/run_folder.h"
#include "studio/http.h"
#include "studio/own_files.h"

namespace shardtune::studio {
namespace {

constexpr std::array kTasks = {"adapter", "model", "gguf", "push"};

// A look may put an export in its place, while another request starts the next.
std::recursive_mutex exports_mutex;

struct Export {
  const char* status = "absent";
  std::string message;
  Json progress;
  fs::path path;
  std::string url;
  int64_t step = 0;  // Of its weights, if they are not the newest.
  std::string dtype;
  Words warnings;
  ErrorCode code;
};

fs::path folder_for(const RunState& run, const std::string& kind) { return run.path / "exports" / kind; }

// An export is made here, so that one that fails leaves the last in place.
fs::path staging_for(const RunState& run, const std::string& kind) { return folder_for(run, kind + ".partial"); }

fs::path target_in(const fs::path& folder, const std::string& kind) {
  return kind == "gguf" ? folder / "model.gguf" : folder;
}

// After a kill at any point, doing it again comes to the same.
void put_in_place(const RunState& run, const std::string& kind) {
  const fs::path staging = staging_for(run, kind);
  if (!is_there(target_in(staging, kind))) return;
  for (const fs::path& file : foreign_files_in_export(folder_for(run, kind)))
    fs::rename(file, staging / file.filename());
  fs::remove_all(folder_for(run, kind));
  fs::rename(staging, folder_for(run, kind));
}

bool has_adapter(const RunState& run) { return run.result && run.result->filename() == run::RunFolder::kAdapter; }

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

Export outcome_of(const Task& task, const RunState& run, const std::string& kind) {
  const std::scoped_lock lock(exports_mutex);
  if (task.is_alive()) return {.status = "working", .progress = task.progress()};
  if (task.note().is_null()) return {};
  const std::string result = task.result();
  if (result.empty())
    return {.status = "failed", .message = task.error().empty() ? kVanished : task.error(), .code = task.error_code()};
  if (kind == "push") return {.status = "ready", .url = result};
  put_in_place(run, kind);
  const fs::path target = target_in(folder_for(run, kind), kind);
  return is_there(target) ? ready_at(run, kind, target) : Export();
}

Export state_of(const RunState& run, const std::string& kind) {
  if (kind == "adapter") {
    if (run.result && has_adapter(run)) return ready_at(run, kind, *run.result);
    if (!run.is_lora()) return {"unavailable", "this run trains all weights, so it has no adapter"};
  }
  if (kind == "gguf" && run.step_of_weights > 0 && !run.can_chat())
    return {"unavailable", "GGUF is for models that write text, and this one gives a class or a number"};
  const Task task(run.path, kind);
  Export last = outcome_of(task, run, kind);
  if (const Json note = task.note(); note.is_object()) {
    last.step = note.value("step", int64_t{0});
    last.dtype = note.value("dtype", "");
    last.warnings = task.warnings();
  }
  // A run that is under way would overtake each export, but one that has ended should not be taken for an older one.
  const bool stands = last.status == std::string_view("working") || run.is_alive() || last.step == run.step_of_weights;
  if (stands && last.status != std::string_view("absent")) return last;
  if (run.step_of_weights == 0) return {"unavailable", "the run has no checkpoint yet; stop it, or wait for one"};
  return kind == "model" && run.result && !has_adapter(run) ? ready_at(run, kind, *run.result) : Export();
}

void add_type(const Json& body, bool may_quantise, Words& words) {
  Words types = {"auto", "fp32", "bf16", "fp16"};
  if (may_quantise) types.insert(types.end(), {"q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"});
  const std::string type = text_field(body, "dtype");
  if (type.empty() || type == "auto") return;
  if (std::ranges::count(types, type) == 0) refuse_field("dtype", fmt::format("one of {}", fmt::join(types, ", ")));
  words.insert(words.end(), {"--dtype", type});
}

Words push_arguments(const RunState& run, const Json& body) {
  refuse_other_fields(body, {"repo", "public", "existing", "adapter", "dtype"});
  const std::string repo = text_field(body, "repo");
  if (!hub::is_repo_id(repo)) refuse_field("repo", "owner/name, in letters, digits, dashes, dots and underscores");
  Words words = {"push", "./" / (flag_field(body, "adapter") ? finished_export(run, "adapter") : run.path), repo};
  if (flag_field(body, "public")) words.emplace_back("--public");
  if (!flag_field(body, "existing")) words.emplace_back("--only-new");
  add_type(body, /*may_quantise=*/false, words);
  return words;
}

// Ollama takes up to 80 letters, digits and a few signs, beginning with no sign.
std::string ollama_name(const RunState& run) {
  constexpr size_t kLongest = 80;
  std::string name;
  for (const unsigned char c : run.record.name.substr(0, kLongest)) {
    if (std::isalnum(c) != 0) name += static_cast<char>(std::tolower(c));
    if (std::isalnum(c) == 0 && !name.empty() && name.back() != '-') name += '-';
  }
  if (name.ends_with('-')) name.pop_back();
  return name.empty() ? "model-" + run.id : name;
}

Json for_ollama(const RunState& run, const fs::path& gguf) {
  const auto commands = [name = ollama_name(run)](const std::string& modelfile) {
    return fmt::format("ollama create {0} -f {1}\nollama run {0}", name, shell_quote(modelfile));
  };
  return {{"here", commands(fs::absolute(gguf).replace_filename("Modelfile"))},
          {"downloaded", commands("./" + download_name(run, "Modelfile"))}};
}

}  // namespace

Json describe_exports(const RunState& run) {
  Json all;
  for (const char* kind : kTasks) {
    const Export one = state_of(run, kind);
    const int64_t step = one.step > 0 ? one.step : run.step_of_weights;
    all[kind] = {{"status", one.status},
                 {"message", text_or_null(one.message)},
                 {"code", text_or_null(one.code.name)},
                 {"cause", text_or_null(one.code.cause)},
                 {"warnings", one.warnings},
                 {"dtype", text_or_null(one.dtype)},
                 {"progress", one.progress},
                 {"step", step > 0 ? Json(step) : Json()},
                 {"bytes", one.path.empty() ? Json() : Json(bytes_at(one.path))},
                 {"path", text_or_null(one.path)},
                 {"url", text_or_null(one.url)}};
    if (kind == std::string_view("gguf")) all[kind]["ollama"] = one.path.empty() ? Json() : for_ollama(run, one.path);
  }
  return all;
}

void start_export(const RunState& run, const std::string& kind, const Json& body, const Program& program) {
  if (std::ranges::count(kTasks, kind) == 0)
    throw Refusal(Status::kNotFound, fmt::format("there is no export {}; use {}", kind, fmt::join(kTasks, ", ")));
  const std::scoped_lock lock(exports_mutex);
  const Export now = state_of(run, kind);
  if (now.status == std::string_view("working")) throw Refusal(Status::kWrongState, "that is under way; wait for it");
  if (run.step_of_weights == 0 || now.status == std::string_view("unavailable"))
    throw Refusal(Status::kWrongState, now.message);
  if (kind == "adapter") refuse_other_fields(body, {});
  if (kind == "adapter" && has_adapter(run)) return;
  const Task task(run.path, kind);
  const Json note = {{"step", run.step_of_weights}, {"dtype", text_field(body, "dtype")}};
  if (kind == "push") return task.start(program, push_arguments(run, body), note);

  refuse_other_fields(body, {"dtype"});
  Words words = {"export", "./" / run.path, "./" / target_in(staging_for(run, kind), kind)};
  add_type(body, kind == "gguf", words);
  if (kind == "adapter") words.insert(words.end(), {"--format", "peft"});
  // First, so that no look takes the new folder for the finished work of the last task.
  task.forget_result();
  fs::remove_all(staging_for(run, kind));
  create_private_folder(staging_for(run, kind));
  task.start(program, words, note);
}

fs::path finished_export(const RunState& run, const std::string& kind) {
  const Export now = state_of(run, kind);
  if (!now.path.empty()) return now.path;
  throw Refusal(Status::kWrongState,
                now.message.empty() ? fmt::format("the {} is not ready; export it first", kind) : now.message);
}

std::string download_name(const RunState& run, const std::string& what) {
  return serve::plain_file_name(run.path.filename().string() + "-" + what);
}

std::string modelfile_for_download(const RunState& run) {
  const std::string text = read_file(finished_export(run, "gguf").replace_filename("Modelfile"));
  // Its first line names the file.
  return fmt::format("FROM \"./{}\"\n{}", download_name(run, "model.gguf"), text.substr(text.find('\n') + 1));
}

}  // namespace shardtune::studio
