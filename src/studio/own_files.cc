#include "studio/own_files.h"

#include <fnmatch.h>

#include <algorithm>

#include "comparison/stored_report.h"
#include "export/companion_files.h"
#include "run/run_folder.h"

namespace shardtune::studio {
namespace {

enum class Kind : uint8_t { kRun, kResult, kExports, kExport, kCheckpoints, kPredictions, kReports, kOwn, kForeign };

bool is_one_of(const std::string& name, std::initializer_list<const char*> patterns) {
  return std::ranges::any_of(patterns, [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; });
}

Kind own_if(bool is_own) { return is_own ? Kind::kOwn : Kind::kForeign; }

Kind kind_in_run(const std::string& name) {
  using run::RunFolder;
  if (name.starts_with(RunFolder::kReplicaPrefix)) return Kind::kRun;
  if (name == RunFolder::kModel || name == RunFolder::kAdapter) return Kind::kResult;
  if (name == comparison::kReportsFolder) return Kind::kReports;
  if (name == "exports") return Kind::kExports;
  // Copies of the checkpoints that the run started from and learnt from.
  if (name == "start" || name == "teacher-copy") return Kind::kExport;
  if (name == RunFolder::kCheckpoints) return Kind::kCheckpoints;
  if (name == RunFolder::kPredictions || name == RunFolder::kCompletions) return Kind::kPredictions;
  return own_if(name == ".studio" || name == "start.json" || name == "teacher-copy.json" ||
                RunFolder::is_own_file(name));
}

bool is_of_model(const std::string& name) {
  return exporting::is_companion(name) ||
         is_one_of(name,
                   {"config.json", "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json",
                    "adapter_config.json", "adapter_model.safetensors", "additional_chat_templates"});
}

Kind kind_of(const std::string& name, Kind parent) {
  if (is_one_of(name, {".DS_Store", "*.partial"})) return Kind::kOwn;
  switch (parent) {
    case Kind::kRun:
      return kind_in_run(name);
    case Kind::kExports:
      return is_one_of(name, {"adapter", "model", "gguf"}) ? Kind::kExport : Kind::kForeign;
    case Kind::kExport:
      return own_if(is_of_model(name) ||
                    is_one_of(name, {"README.md", "model.gguf", "Modelfile", "shardtune-unfinished.json"}));
    case Kind::kCheckpoints:
      return own_if(checkpoint::Directory::is_own_name(name));
    case Kind::kPredictions:
      return own_if(run::RunFolder::is_predictions_file(name));
    case Kind::kReports:
      return own_if(is_one_of(name, {"*.json", "*.html"}) && comparison::is_report_name(fs::path(name).stem()));
    default:
      return own_if(is_of_model(name));
  }
}

void collect(const fs::path& path, Kind kind, std::vector<fs::path>& foreign) {
  if (kind == Kind::kOwn) return;
  if (kind == Kind::kForeign || !fs::is_directory(path)) return foreign.push_back(path);
  for (const fs::directory_entry& entry : fs::directory_iterator(path)) {
    // Deleting a link loses nothing that it leads to.
    const Kind inner = kind_of(entry.path().filename(), kind);
    if (inner == Kind::kForeign || !entry.is_symlink()) collect(entry, inner, foreign);
  }
}

std::vector<fs::path> foreign_files(const fs::path& folder, Kind kind) {
  std::vector<fs::path> foreign;
  if (fs::exists(folder)) collect(folder, kind, foreign);
  return foreign;
}

}  // namespace

std::vector<fs::path> foreign_files_in_run(const fs::path& run) { return foreign_files(run, Kind::kRun); }

std::vector<fs::path> foreign_files_in_export(const fs::path& folder) { return foreign_files(folder, Kind::kExport); }

}  // namespace shardtune::studio
