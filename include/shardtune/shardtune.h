// shardtune as a library. It needs C++17, and every later release keeps what is here.
//
// Each function does what the verb of its name does, blocks until it is done, and writes its progress to standard
// error. The work runs in a forked process, so the caller's signal handlers, threads and memory stay as they were, and
// a crash becomes an Error. Any thread may call, and several may at once. A caller that has used CUDA itself cannot use
// device=cuda, as CUDA does not survive a fork.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace shardtune {
inline namespace v1 {

// Any failure. The message is the one that the program would print.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Input that must be corrected: what the program exits 2 for.
class BadInput : public Error {
 public:
  using Error::Error;
};

// A run that was asked to stop, and has saved what it had. The same call again continues it.
class Stopped : public Error {
 public:
  using Error::Error;
};

// As in "0.1.0".
std::string version();

// Recipe keys, each as on the command line: "lora.rank=16".
using Settings = std::vector<std::string>;

struct Recipe {
  std::filesystem::path file;  // YAML, native or another tool's; or empty.
  Settings settings;           // These win over the file.
};

// Bytes of memory are those of one rank.
struct Plan {
  bool fits = false;
  std::string obstacle;  // If it does not fit, why.
  int64_t trained_parameters = 0;
  int64_t peak_host_bytes = 0;
  int64_t peak_device_bytes = 0;
  int64_t disk_bytes = 0;
};

// Predicts a run on this host, without the model's weights.
Plan plan(const Recipe& recipe, int ranks = 1);

struct TrainOptions {
  // On this host. If empty, the caller is the rank that torchrun, Slurm or Open MPI made it, or else the only one.
  std::optional<int> ranks;
  // How often to restart when a rank dies or freezes.
  int max_restarts = 0;
  // Asked ten times a second, on the calling thread. Once it says so, the run saves and `train` throws Stopped.
  std::function<bool()> should_stop;
};

// Trains, or continues the run in the recipe's `output`. Returns the folder of the resulting model or adapter.
// If the caller dies or a callback throws, the run saves and ends.
std::filesystem::path train(const Recipe& recipe, const TrainOptions& options = {});

// Below, `model` is a model folder, a Hub id, an adapter folder, a run or a checkpoint.

// Scores `data.validation`. The names are those of `eval --json`: loss, perplexity, trained_tokens and so on.
std::map<std::string, double> evaluate(const std::string& model, const Settings& settings = {});

struct GenerateOptions {
  Settings settings;
  std::optional<std::string> system;
  bool raw = false;  // Continues the prompt as it is, without the chat template.
  int max_tokens = 256;
  std::optional<double> temperature;  // Without any of these three, each token is the likeliest.
  std::optional<int> top_k;
  std::optional<double> top_p;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  // Gets the answer piece by piece as it is written, on the calling thread. It may throw, to end the answer.
  std::function<void(std::string_view)> on_text;
};

std::string generate_text(const std::string& model, const std::string& prompt, const GenerateOptions& options = {});

struct ExportOptions {
  // fp32, bf16 or fp16, or for GGUF also q8_0, q6_k, q5_k_m, q4_k_m or q4_0; empty for the model's own.
  std::string dtype;
  std::string base;  // Where the base model is, if not where the run or adapter says.
};

// Writes a GGUF file if `out` ends in .gguf, or else a Hugging Face folder, with any adapter merged. Returns its path.
std::filesystem::path export_model(const std::string& model, const std::filesystem::path& out,
                                   const ExportOptions& options = {});

}  // namespace v1
}  // namespace shardtune
