#include "plan/model_files.h"

#include <fmt/ranges.h>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/spelling.h"
#include "crypto/sha256.h"
#include "data/encode/built_in_templates.h"
#include "data/text_tools.h"

namespace shardtune::planning {
namespace {

bool holds_adapter(const fs::path& folder) {
  std::error_code unreadable;
  return fs::exists(folder / model::kAdapterConfigFile, unreadable);
}

// Catches an adapter, or a folder around one model or adapter such as a run's, given where a model is wanted.
void check_is_not_result(const hub::ModelSource& source) {
  const fs::path& folder = source.folder();
  if (fs::exists(folder / "config.json")) return;
  std::vector<fs::path> inside;
  std::error_code unreadable;
  for (const fs::path& entry : fs::directory_iterator(folder, unreadable)) {
    const bool is_result = holds_adapter(entry) || fs::exists(entry / "config.json", unreadable);
    if (is_result && !entry.has_extension()) inside.push_back(entry);
  }
  if (holds_adapter(folder)) inside = {folder};
  if (inside.size() != 1) return;
  const fs::path& meant = inside.front();
  if (!holds_adapter(meant))
    throw InputError("{} has no config.json; use {}", source.name(), shell_quote("model=" + meant.string()));
  throw InputError("{} holds an adapter, not a model; use {} {}", source.name(),
                   shell_quote("model=" + model::AdapterBase::read(meant).name),
                   shell_quote("lora.init=" + meant.string()));
}

model::Config read_config(const hub::ModelSource& source) {
  const fs::path file = source.folder() / "config.json";
  if (!fs::exists(file))
    throw InputError("{} has no config.json; name a Hugging Face model folder or Hub id", source.name());
  return model::Config::read(file);
}

fs::path tokenizer_folder(const hub::ModelSource& source, const recipe::Recipe& recipe) {
  const fs::path folder = folder_with("tokenizer.json", source, recipe);
  return folder == source.folder() ? folder_with("vocab.json", source, recipe) : folder;
}

// Whether a class that both name is another output in each.
bool moves_a_class(const std::vector<std::string>& before, const std::vector<std::string>& now) {
  for (size_t i = 0; i < std::min(before.size(), now.size()); ++i) {
    if (before[i] != now[i] && std::ranges::count(before, now[i]) > 0) return true;
  }
  return false;
}

// The files' own head stays if it has the right size, and its outputs keep their meanings.
void set_head(const model::TuningOptions& tuning, bool is_multi_label, model::ScoreHead& head) {
  if (tuning.head_outputs == 0) return;
  bool is_new = head.outputs != tuning.head_outputs;
  if (is_new && head.outputs > 0) {
    log::warn("the model's head has {} and the data calls for {}, so a new one is trained",
              counted(head.outputs, "output"), tuning.head_outputs);
  } else if (!is_new && moves_a_class(head.labels, tuning.head_labels)) {
    log::warn("the model's head has the classes {} and the data has {}, so a new one is trained",
              fmt::join(head.labels, ", "), fmt::join(tuning.head_labels, ", "));
    is_new = true;
  }
  const bool regresses = tuning.head_problem == model::TuningOptions::Problem::kRegression;
  head = {tuning.head_outputs, tuning.head_labels,
          regresses        ? "regression"
          : is_multi_label ? "multi_label_classification"
                           : "single_label_classification",
          is_new, tuning.head_scale};
}

void check_agrees(const model::LoraOptions& given, const model::Adapter& adapter) {
  if ((given.dora && !adapter.dora) || (given.rslora && !adapter.rank_stabilised)) {
    throw InputError("{} is no {} adapter, and lora.init keeps its kind; leave out lora.{}", given.init,
                     given.dora && !adapter.dora ? "DoRA" : "rsLoRA", given.dora && !adapter.dora ? "dora" : "rslora");
  }
  if (!given.modules_to_save.empty()) log::warn("lora.init has its own modules_to_save, which replace the recipe's");
  if (!given.token_rows.empty() && given.token_rows.front() != "none")
    log::warn("lora.init has its own token rows, which replace the recipe's");
}

void add_missing_chatml_markers(const fs::path& tokenizer_folder, std::vector<std::string>& added_tokens) {
  const text::Tokenizer tokenizer = text::Tokenizer::load(tokenizer_folder, added_tokens);
  for (const char* marker : data::kChatMlMarkers) {
    if (!tokenizer.find_token(marker)) added_tokens.emplace_back(marker);
  }
}

}  // namespace

hub::ModelSource fetch_model_settings(const recipe::Recipe& recipe) {
  if (recipe.model.empty()) {
    throw InputError("`model` is not set; add a folder or Hub id, as in model=HuggingFaceTB/SmolLM2-135M-Instruct");
  }
  hub::ModelSource source(recipe.model, recipe.revision);
  source.fetch_settings();
  check_is_not_result(source);
  if (source.commit().empty() && recipe.revision != "main") log::warn("revision has no effect on a model folder");
  return source;
}

fs::path folder_with(const std::string& file, const hub::ModelSource& source, const recipe::Recipe& recipe) {
  const fs::path adapter = recipe.lora.init;
  return !adapter.empty() && fs::exists(adapter / file) ? adapter : source.folder();
}

data::ChatFormat load_format(const hub::ModelSource& source, const recipe::Recipe& recipe) {
  const fs::path tokenizer = tokenizer_folder(source, recipe);
  const fs::path template_file = folder_with("chat_template.jinja", source, recipe) / "chat_template.jinja";
  const bool apart = recipe.data.chat_template == "auto" && tokenizer == source.folder() &&
                     template_file != tokenizer / "chat_template.jinja";
  const std::string& system = recipe.data.default_system;
  return data::ChatFormat::load(tokenizer, apart ? template_file.string() : recipe.data.chat_template,
                                recipe.tuning.added_tokens, recipe.data.markers, recipe.data.date)
      .with_default_system(system == "none" ? "" : data::unescaped(system))
      .with_thinking(recipe.data.thinking);
}

std::optional<text::Tokenizer> find_tokenizer(const hub::ModelSource& source, const recipe::Recipe& recipe) {
  const fs::path folder = tokenizer_folder(source, recipe);
  if (!fs::exists(folder / "tokenizer.json") && !fs::exists(folder / "vocab.json")) return std::nullopt;
  return text::Tokenizer::load(folder);
}

std::string digest_of_tokenizer(const data::ChatFormat& format) {
  if (!format.has_tokenizer()) return "";
  crypto::Sha256 hash;
  const bool is_one_file = fs::exists(format.folder() / "tokenizer.json");
  for (const char* name : is_one_file ? std::vector{"tokenizer.json"} : std::vector{"vocab.json", "merges.txt"})
    hash.add(read_file(format.folder() / name));
  hash.add(Json(format.tokenizer().special_tokens()).dump());
  return hash.finish();
}

ModelSettings::ModelSettings(const recipe::Recipe& recipe)
    : source(fetch_model_settings(recipe)), tuning(recipe.tuning), config(read_config(source)) {
  const model::LoraOptions& lora = recipe.lora;
  if (!lora.init.empty()) {
    adapter_folder = lora.init;
    adapter = model::Adapter::read(lora.init, config);
    check_agrees(lora, *adapter);
    if (lora.dropout > 0) adapter->dropout = lora.dropout;
  }
  if (recipe.train.from_scratch && config.is_wrapped())
    throw InputError(
        "train.from_scratch would leave {} without its parts for images or sound; use a model that reads text alone",
        source.name());
  set_head(tuning, recipe.objective.is_multi_label, config.head);
  if (lora.init.empty() && lora.rank > 0) adapter = model::Adapter::from_options(lora, config);
  if (adapter) adapter->quantised_base = lora.quantize == model::LoraOptions::Quantize::kNf4;
  if (!adapter && lora.quantize != model::LoraOptions::Quantize::kNone) {
    throw InputError(
        "lora.quantize is for the frozen weights under an adapter; train one with lora.rank=16, or leave it out");
  }

  if (recipe.data.chat_template == data::kChatMlName)
    add_missing_chatml_markers(tokenizer_folder(source, recipe), tuning.added_tokens);
  if (tuning.added_tokens.empty()) return;
  const int64_t tokens = text::Tokenizer::load(tokenizer_folder(source, recipe), tuning.added_tokens).size();
  config.added_rows = std::max<int64_t>(tokens - config.vocabulary, 0);
  if (config.added_rows > 0 && !config.can_add_tokens)
    throw InputError(
        "data.added_tokens would grow the vocabulary, but {} has embeddings for each layer, which cannot grow; use "
        "tokens that it has",
        source.name());
  config.vocabulary += config.added_rows;
  if (!adapter) return;
  adapter->whole[config.embedding_module()] = adapter->whole[model::kHeadModule] = true;
  adapter->keeps_tie |= !adapter_folder;
  if (!adapter->token_rows.empty()) {
    throw InputError("new tokens train the whole embedding, and this adapter trains some of its rows; {}",
                     adapter_folder ? "merge lora.init first" : "leave out lora.token_rows");
  }
}

void ModelSettings::check_fits(const data::Dataset& samples) const {
  const data::LargestId& largest = samples.largest_id();
  if (largest.id >= config.vocabulary) {
    throw InputError(
        "{}: the token id {} is outside the model's vocabulary of {}; use the tokenizer that belongs to {}",
        largest.place, largest.id, format_count(config.vocabulary), source.name());
  }
  if (const int64_t limit = config.position_limit(); limit > 0 && samples.longest_sequence() > limit) {
    throw InputError("a sample has {} tokens, but {} has learnt positions for only {}; use data.max_length={}",
                     format_count(samples.longest_sequence()), source.name(), format_count(limit), limit);
  }
  if (samples.longest_sequence() > config.max_positions) {
    log::warn("a sample has {} tokens, more than the {} that the model was made for; data.max_length={} would cut it",
              format_count(samples.longest_sequence()), format_count(config.max_positions), config.max_positions);
  }
}

ModelFiles ModelFiles::open(const ModelSettings& settings, const recipe::Recipe& recipe, bool training,
                            int64_t block_rows) {
  std::optional<fs::path> folder;
  if (!recipe.train.from_scratch) {
    settings.source.fetch_weights();
    folder = settings.source.folder();
  }
  model::Config config = settings.config;
  model::StartingWeights weights(folder, settings.adapter_folder, recipe.seed, config);
  model::Architecture architecture(config, settings.adapter, training, block_rows, settings.tuning);
  weights.bind(architecture);
  return {std::move(architecture), std::move(weights)};
}

}  // namespace shardtune::planning
