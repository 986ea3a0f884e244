#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/file.h"
#include "hub/upload.h"
#include "run/past_run.h"

// Turns runs, checkpoints and adapters into models for others: the verbs `merge`, `export` and `push`. Each returns
// where its result is, and throws InputError for bad input.
namespace shardtune::publish {

// An empty value leaves the choice to the inputs.
struct ExportOptions {
  std::string base;
  std::string format;  // hf, peft or gguf.
  std::string type;
  std::string device;  // auto, cpu or cuda.
  std::optional<int64_t> shard_bytes;
};

struct PushOptions {
  hub::UploadOptions upload;
  ExportOptions model;
  bool merge = false;  // Even an adapter folder.
  fs::path staging;
};

fs::path merge(const std::string& adapter, const fs::path& out, const ExportOptions& options);
fs::path export_model(const std::string& source, const fs::path& out, const ExportOptions& options);
std::string push(const fs::path& named, const PushOptions& options);

// Writes the model or adapter that the run would have saved at that step. `base` may be empty.
void save_checkpoint_as_result(const run::PastRun& checkpoint, const std::string& base, const fs::path& out);

}  // namespace shardtune::publish
