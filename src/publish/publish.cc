#include "publish/publish.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <thread>

#include "base/local_path.h"
#include "base/log.h"
#include "base/near_path.h"
#include "base/quantity.h"
#include "comparison/summary.h"
#include "export/gguf/gguf_file.h"
#include "export/model_folder.h"
#include "export/model_upload.h"
#include "hub/names.h"
#include "launch/child.h"
#include "launch/device.h"
#include "launch/launcher.h"
#include "ops/gpu.h"
#include "publish/export_inputs.h"
#include "run/past_run.h"
#include "run/run_folder.h"

namespace shardtune::publish {
namespace {

using exporting::ModelInputs;
using exporting::ModelPlan;
using ops::DType;

// As GGUF spells it, from any usual spelling. Empty for auto.
std::string type_named(std::string name) {
  absl::AsciiStrToLower(&name);
  const std::map<std::string, std::string> aliases = {{"auto", ""},    {"fp32", "f32"},    {"float32", "f32"},
                                                      {"fp16", "f16"}, {"float16", "f16"}, {"bfloat16", "bf16"}};
  if (aliases.contains(name)) return aliases.at(name);
  if (name.empty() || std::ranges::count(exporting::gguf::kTypeNames, name) > 0) return name;
  throw InputError("--dtype is {:?}; use fp32, bf16 or fp16, or for GGUF also q8_0, q6_k, q5_k_m, q4_k_m or q4_0",
                   name);
}

std::optional<DType> folder_type(const std::string& given) {
  const std::string name = type_named(given);
  if (name.starts_with('q')) {
    throw InputError("--dtype {} is only for GGUF; use fp32, bf16 or fp16, or `shardtune export --format gguf`", name);
  }
  if (name.empty()) return std::nullopt;
  return name == "f32" ? DType::kF32 : name == "f16" ? DType::kF16 : DType::kBF16;
}

exporting::ShardOptions shard_options(const ExportOptions& options) {
  exporting::ShardOptions shards{.threads = launch::threads_per_rank(1)};
  shards.shard_bytes = options.shard_bytes.value_or(shards.shard_bytes);
  return shards;
}

// Only an adapter's matmuls are worth a GPU.
void select_device(const ModelInputs& inputs, const std::string& name) {
  std::optional<recipe::Device> given;
  if (name == "cpu" || name == "cuda") given = name == "cpu" ? recipe::Device::kCpu : recipe::Device::kCuda;
  launch::require_device(given);
  if (inputs.adapter && launch::resolve_device(given) == recipe::Device::kCuda) ops::select_gpu(0);
}

ModelPlan plan_for(const ModelInputs& inputs, std::optional<DType> type, const ExportOptions& options) {
  select_device(inputs, options.device);
  return ModelPlan::of(inputs, type);
}

template <typename Open>
fs::path write_folder(const Open& open, const std::string& source, const fs::path& out, const ExportOptions& options) {
  const std::optional<DType> type = folder_type(options.type);
  exporting::check_is_free(out);
  const ModelInputs inputs = open(source, options.base);
  const ModelPlan plan = plan_for(inputs, type, options);
  exporting::write_model_folder(plan, out, shard_options(options));
  log::info("Wrote {} in {}", format_bytes(bytes_of(plan.tensors)), ops::name_of(plan.type));
  return out;
}

fs::path write_adapter(const std::string& source, const fs::path& out, const ExportOptions& options) {
  if (options.shard_bytes || !options.device.empty()) {
    throw InputError("an adapter is written as it is, in one file; leave out --max-shard-size and --device");
  }
  const DType type = folder_type(options.type).value_or(DType::kF32);
  exporting::check_is_free(out);
  const exporting::Source adapter = open_adapter_of_run(source, options.base);
  ModelPlan plan = ModelPlan::of_adapter(adapter, type);
  if (const std::optional<std::string> card = comparison::card_of_result(adapter.folder))
    plan.files["README.md"] = *card;
  exporting::write_model_folder(plan, out, shard_options(options));
  log::info("Wrote {} in {}", format_bytes(bytes_of(plan.tensors)), ops::name_of(plan.type));
  return out;
}

fs::path write_gguf(const std::string& source, fs::path out, const ExportOptions& options) {
  if (options.shard_bytes) throw InputError("GGUF is written as one file; leave out --max-shard-size");
  std::string type = type_named(options.type);
  const bool into_folder = fs::is_directory(out) || (!out.empty() && !out.has_filename());
  if (!into_folder) exporting::gguf::check_is_free(out);
  const ModelInputs inputs = open_for_export(source, options.base);
  const ModelPlan plan = plan_for(inputs, std::nullopt, options);
  if (type.empty()) type = type_named(std::string(ops::name_of(plan.type)));
  if (into_folder) out /= fmt::format("{}-{}.gguf", plan.name, type);
  exporting::gguf::write_file(plan, out, type, launch::threads_per_rank(1));
  log::info("Wrote {} in {}", format_bytes(static_cast<int64_t>(fs::file_size(out))), type);
  return out;
}

}  // namespace

fs::path merge(const std::string& adapter, const fs::path& out, const ExportOptions& options) {
  require_local_path(out.string(), "the output");
  if (out.extension() == ".gguf") {
    throw InputError("`merge` writes a folder; for GGUF, use `shardtune export ADAPTER {} --base BASE`", out.string());
  }
  return write_folder(open_for_merge, adapter, out, options);
}

fs::path export_model(const std::string& source, const fs::path& out, const ExportOptions& options) {
  require_local_path(out.string(), "the output");
  if (options.format == "peft") return write_adapter(source, out, options);
  const bool gguf = options.format.empty() ? out.extension() == ".gguf" : options.format == "gguf";
  return gguf ? write_gguf(source, out, options) : write_folder(open_for_export, source, out, options);
}

void save_checkpoint_as_result(const run::PastRun& checkpoint, const std::string& base, const fs::path& out) {
  // Its caller may fork ranks later, which it could not once a kernel had run in it.
  launch::Child child("the export of a checkpoint", [&] {
    export_model(checkpoint.checkpoint_folder(), out,
                 {.base = base, .format = checkpoint.trained_adapter() ? "peft" : "hf"});
  });
  while (child.poll() == launch::Child::Ending::kNotYet) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  if (child.poll() != launch::Child::Ending::kSuccess) child.report();
}

std::string push(const fs::path& named, const PushOptions& options) {
  hub::require_repo_id(options.upload.repo);
  const fs::path source = run::furthest_local_replica(named);
  if (!fs::exists(source)) {
    throw InputError("{} does not exist; {}", source.string(),
                     near_path_or(source, "name a run, a checkpoint, a folder or a file"));
  }
  const ExportOptions& model = options.model;
  if (!options.merge && !run::PastRun::is_at(source)) {
    if (!model.base.empty() || !model.type.empty() || !model.device.empty() || model.shard_bytes ||
        !options.staging.empty()) {
      throw InputError(
          "{} is sent as it is, which --base, --dtype, --device, --max-shard-size and --staging-dir cannot change; "
          "leave them out, or add --merge for an adapter",
          source.string());
    }
    return exporting::push_files(source, options.upload, comparison::card_of_result(source));
  }
  const std::optional<DType> type = folder_type(model.type);
  const ModelInputs inputs = open_for_export(source, model.base);
  if (options.merge && !inputs.adapter) throw InputError("{} is no adapter; leave out --merge", source.string());
  require_local_path(options.staging.string(), "--staging-dir");
  if (!options.staging.empty()) create_folder(options.staging);
  return exporting::push_model(plan_for(inputs, type, model), options.staging.empty() ? source : options.staging,
                               shard_options(model), options.upload);
}

}  // namespace shardtune::publish
