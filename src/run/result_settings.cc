#include "run/result_settings.h"

#include "base/json.h"
#include "base/untrusted_json.h"
#include "data/encode/saved_format.h"
#include "data/store/token_cache.h"
#include "export/model_plan.h"
#include "generate/completion_text.h"
#include "model/heads/head_settings.h"
#include "run/model_digest.h"

namespace shardtune::run {
namespace {

constexpr const char* kGenerationConfig = "generation_config.json";

// Many programs stop at the tokenizer's EOS alone, which for a base model is not what ends an answer.
void make_end_of_turn_eos(const TrainedFrom& start, const fs::path& folder) {
  using enum data::Format;
  const data::Format rows = start.recipe.data.format;
  const std::optional<text::TokenId> end = start.format.end_of_turn_token();
  // Files of unlike formats leave it on auto.
  if (!end || (rows != kAuto && rows != kPromptAnswer && rows != kAlpaca && rows != kMessages && rows != kShareGpt))
    return;
  const std::vector<int32_t> usual =
      generate::configured_stop_tokens(planning::folder_with(kGenerationConfig, start.source, start.recipe));
  const bool is_known = end == start.format.tokenizer().eos_id() || std::ranges::count(usual, *end) > 0;
  if (!is_known && !start.format.depends_on_eos())
    data::name_eos_token(folder, start.format.tokenizer().token_text(*end).value_or(""));
}

}  // namespace

Json generation_config(const TrainedFrom& start) {
  const fs::path base = planning::folder_with(kGenerationConfig, start.source, start.recipe);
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
  make_end_of_turn_eos(start, folder);
  write_json_file(folder / kGenerationConfig, generation_config(start));
  if (model.adapter) {
    if (!start.base_digest.empty()) record_base_digest(folder, start.base_digest);
    const std::string base =
        source.commit().empty() ? fs::absolute(source.folder()).lexically_normal().string() : source.name();
    return model.adapter->write_config(folder, {base, source.commit()}, model.config);
  }
  Json config = read_json_object(source.folder() / "config.json");
  exporting::name_type_in_config(config, type);
  config["tie_word_embeddings"] = model.config.tied;
  Json& text = model.config.is_wrapped() && config.contains("text_config") ? config["text_config"] : config;
  text["vocab_size"] = model.config.vocabulary;
  if (text.contains("tie_word_embeddings")) text["tie_word_embeddings"] = model.config.tied;
  // Every weight is saved in floats.
  text.erase("quantization_config");
  config.erase("quantization_config");
  if (model.score_unit) model::make_classifier(*model.config.family, model.config.head, config);
  write_json_file(folder / "config.json", config);
}

KeptSettings::KeptSettings(const TrainedFrom& start, const model::Architecture& model, ops::DType type,
                           const fs::path& scratch) {
  fs::remove_all(scratch);
  create_folder(scratch);
  write_result_settings(start, model, type, scratch);
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(scratch)) {
    if (!entry.is_regular_file()) continue;
    files_.emplace(entry.path().lexically_relative(scratch), data::scratch_file())
        .first->second.append(read_file(entry));
  }
  fs::remove_all(scratch);
}

void KeptSettings::write(const fs::path& folder) const {
  for (const auto& [name, file] : files_) {
    std::string contents(file.size(), '\0');
    file.read_at(0, std::as_writable_bytes(std::span(contents)));
    create_folder((folder / name).parent_path());
    write_file_atomically(folder / name, contents);
  }
}

void to_result_units(const std::string& tensor, const objective::ObjectiveOptions& objective, std::span<float> values) {
  if (objective.name != objective::Loss::kRegression || !tensor.ends_with(model::kScoreName)) return;
  for (float& value : values) value = static_cast<float>(value * objective.label_unit());
}

}  // namespace shardtune::run
