#include "job/result_settings.h"

#include "base/json.h"
#include "export/model_plan.h"
#include "generate/completion_text.h"

namespace shardtune::job {
namespace {

constexpr const char* kGenerationConfig = "generation_config.json";

}  // namespace

Json generation_config(const TrainedFrom& start) {
  const fs::path base = folder_with(kGenerationConfig, start.source, start.recipe);
  Json json = fs::exists(base / kGenerationConfig) ? read_json_object(base / kGenerationConfig) : Json::object();
  // With this mark, transformers would take the stop tokens from config.json instead.
  json.erase("_from_model_config");
  const std::vector<int32_t> stop_tokens = generate::CompletionText(start.format, base).stop_tokens();
  if (!stop_tokens.empty()) json["eos_token_id"] = stop_tokens;
  return json;
}

void write_result_settings(const TrainedFrom& start, const model::Architecture& model, ops::DType type,
                           const fs::path& folder) {
  const hub::ModelSource& source = start.source;
  start.format.save(folder);
  write_json_file(folder / kGenerationConfig, generation_config(start));
  if (model.adapter) {
    const std::string base =
        source.commit().empty() ? fs::absolute(source.folder()).lexically_normal().string() : source.name();
    return model.adapter->write_config(folder, {base, source.commit()}, model.config);
  }
  Json config = read_json_object(source.folder() / "config.json");
  exporting::name_type_in_config(config, type);
  config["tie_word_embeddings"] = model.config.tied;
  write_json_file(folder / "config.json", config);
}

std::vector<weights::TensorInfo> trained_tensors(const model::Architecture& model, ops::DType type) {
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

}  // namespace shardtune::job
