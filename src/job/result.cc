#include "job/result.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "generate/completion_text.h"

namespace shardtune::job {
namespace {

using ops::DType;

constexpr const char* kGenerationConfig = "generation_config.json";

DType save_type(const recipe::Recipe& recipe) {
  if (recipe.train.save_dtype == recipe::SaveType::kBf16) return DType::kBF16;
  return recipe.train.save_dtype == recipe::SaveType::kFp16 ? DType::kF16 : DType::kF32;
}

std::vector<weights::TensorInfo> trained_tensors(const model::Architecture& model, DType type) {
  std::vector<weights::TensorInfo> tensors;
  for (const unit::Unit& unit : model.units) {
    for (const unit::Parameter& parameter : unit.parameters) {
      if (parameter.trained && parameter.first_row == 0) {
        tensors.push_back({parameter.name, weights::type_name(type), parameter.shape});
      }
    }
  }
  return tensors;
}

void write_model_config(const TrainingPlan& plan, const model::Config& config, const fs::path& folder) {
  Json json = read_json_object(plan.settings.source.folder() / "config.json");
  const DType type = save_type(plan.recipe);
  const char* name = type == DType::kBF16 ? "bfloat16" : type == DType::kF16 ? "float16" : "float32";
  // transformers 4 reads the one key, and 5 prefers the other.
  json["torch_dtype"] = name;
  json["dtype"] = name;
  json["tie_word_embeddings"] = config.tied;
  write_json_file(folder / "config.json", json);
}

void write_generation_config(const TrainingPlan& plan, const fs::path& folder) {
  const fs::path base = folder_with(kGenerationConfig, plan.settings.source, plan.recipe);
  Json json = fs::exists(base / kGenerationConfig) ? read_json_object(base / kGenerationConfig) : Json::object();
  // With this mark, transformers would take the stop tokens from config.json instead.
  json.erase("_from_model_config");
  const std::vector<int32_t> stop_tokens = generate::CompletionText(plan.format, base).stop_tokens();
  if (!stop_tokens.empty()) json["eos_token_id"] = stop_tokens;
  write_json_file(folder / kGenerationConfig, json);
}

weights::TensorFiles start_folder(const TrainingPlan& plan, const model::Architecture& model, const fs::path& folder) {
  fs::remove_all(folder);
  create_folder(folder);
  plan.format.save(folder);
  write_generation_config(plan, folder);
  const std::vector<weights::TensorInfo> tensors = trained_tensors(model, save_type(plan.recipe));
  if (!model.adapter) {
    write_model_config(plan, model.config, folder);
    return weights::TensorFiles::create_model(folder, tensors);
  }
  const hub::ModelSource& source = plan.settings.source;
  const std::string base =
      source.commit().empty() ? fs::absolute(source.folder()).lexically_normal().string() : source.name();
  model.adapter->write_config(folder, {base, source.commit()}, model.config);
  return weights::TensorFiles::create_file(folder / model::kAdapterWeightsFile, tensors);
}

void check_finite(const unit::Parameter& parameter, const ops::Matrix& values, DType type) {
  // Just under these, a value still rounds to the type's largest.
  const float limit = type == DType::kF16 ? 65520.0F : type == DType::kBF16 ? 0x1.ffp127F : INFINITY;
  const std::span all(values.row<float>(0), values.cols);
  if (std::ranges::all_of(all, [&](float value) { return std::abs(value) < limit; })) return;
  throw RunError("{} has values that are not finite in {}, so nothing was saved; lower optimizer.lr", parameter.name,
                 ops::name_of(type));
}

}  // namespace

void save_result(const TrainingPlan& plan, const model::Architecture& model, Engine& engine, comm::Group& group,
                 const fs::path& folder) {
  if (group.rank() != 0) {
    engine.store.stream_trained({});
    return;
  }
  const fs::path staged = folder.string() + ".partial";
  const DType type = save_type(plan.recipe);
  try {
    const weights::TensorFiles files = start_folder(plan, model, staged);
    std::vector<std::byte> memory;
    engine.store.stream_trained([&](const unit::Parameter& parameter, int64_t first, const ops::Matrix& values) {
      check_finite(parameter, values, type);
      memory.resize(values.cols * bytes_of(type));
      const ops::Matrix rounded{memory.data(), type, ops::Place::kHost, 1, values.cols, values.cols};
      engine.kernels->copy(values, rounded);
      files.write(parameter.name, first, rounded);
    });
    publish_folder(staged, folder);
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(staged, ignored);
    throw;
  }
}

}  // namespace shardtune::job
