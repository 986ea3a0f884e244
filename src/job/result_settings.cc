#include "job/result_settings.h"

#include "base/json.h"
#include "export/model_plan.h"
#include "generate/completion_text.h"
#include "model/head_settings.h"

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
  if (start.format.has_tokenizer()) start.format.tokenizer().complete_copy(folder);
  write_json_file(folder / kGenerationConfig, generation_config(start));
  if (model.adapter) {
    const std::string base =
        source.commit().empty() ? fs::absolute(source.folder()).lexically_normal().string() : source.name();
    return model.adapter->write_config(folder, {base, source.commit()}, model.config);
  }
  Json config = read_json_object(source.folder() / "config.json");
  exporting::name_type_in_config(config, type);
  config["tie_word_embeddings"] = model.config.tied;
  config["vocab_size"] = model.config.vocabulary;
  if (model.score_unit) model::make_classifier(model.config.family, model.config.head, config);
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

std::string second_name(const model::Architecture& model, const std::string& name) {
  const std::string prefix = model::kPeftPrefix;
  return model.has_tied_head() && name == prefix + model::kEmbeddingName ? prefix + model::kHeadName : "";
}

std::vector<const unit::Parameter*> frozen_in_result(const model::Architecture& model) {
  std::vector<const unit::Parameter*> frozen;
  for (const unit::Unit& unit : model.units) {
    for (const unit::Parameter& parameter : unit.parameters) {
      if (!parameter.trained && parameter.first_row == 0 && (!model.adapter || model::is_of_adapter(parameter))) {
        frozen.push_back(&parameter);
      }
    }
  }
  return frozen;
}

void add_frozen_tensors(ModelFiles files, exporting::StoredTensors& tensors) {
  const auto kept = std::make_shared<const ModelFiles>(std::move(files));
  for (const unit::Parameter* parameter : frozen_in_result(kept->architecture)) {
    const auto read = [kept, parameter](int64_t first_byte, std::span<std::byte> bytes) {
      const int64_t width = bytes_of(parameter->stored);
      const int64_t count = std::ssize(bytes) / width;
      kept->weights.read(*parameter, first_byte / width,
                         {bytes.data(), parameter->stored, ops::Place::kHost, 1, count, count});
    };
    tensors[parameter->name] = {{parameter->name, weights::type_name(parameter->stored), parameter->shape}, read};
  }
}

}  // namespace shardtune::job
