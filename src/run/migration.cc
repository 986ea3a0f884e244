#include "run/migration.h"

#include <algorithm>
#include <ranges>

#include "base/json.h"
#include "base/quantity.h"
#include "crypto/sha256.h"
#include "data/text_tools.h"
#include "recipe/list_text.h"
#include "recipe/schema.h"

namespace shardtune::run {
namespace {

// Marks the digest of version 1 in a migrated fingerprint.
constexpr std::string_view kOfWindows = "windows:";

// Of config.json and of evenly spaced windows of each tensor.
std::string digest_of_windows(const planning::ModelSettings& settings, const planning::ModelFiles& files) {
  constexpr int64_t kWindows = 16;
  constexpr int64_t kWindowElements = 4096;
  // By name, so that the order of the units does not matter.
  std::map<std::string, const unit::Parameter*> tensors;
  for (const unit::Unit& unit : files.architecture.units) {
    for (const unit::Parameter& parameter : unit.parameters) {
      if (files.weights.is_in_files(parameter)) tensors[parameter.name] = &parameter;
    }
  }

  crypto::Sha256 hash;
  hash.add(nlohmann::json(read_json_object(settings.source.folder() / "config.json")).dump());
  std::vector<std::byte> memory(kWindowElements * bytes_of(ops::DType::kF32));
  for (const auto& [name, parameter] : tensors) {
    const int64_t elements = weights::TensorInfo{.shape = parameter->shape}.elements();
    for (int64_t first = 0; first < elements; first += std::max(kWindowElements, ceil_div(elements, kWindows))) {
      const int64_t count = std::min(kWindowElements, elements - first);
      const ops::Matrix window{memory.data(), parameter->stored, ops::Place::kHost, 1, count, count};
      files.weights.read(*parameter, first, window);
      hash.add({reinterpret_cast<const char*>(window.bytes().data()), window.bytes().size()});
    }
  }
  return hash.finish();
}

// The first runs recorded [a, b,c] for what is now [a, "b,c"].
void quote_lists(Fingerprint& run) {
  for (auto& [name, value] : run.settings) {
    const recipe::Key* const key = recipe::find_key(name);
    const bool is_list = key != nullptr && key->takes_several && value.starts_with('[') && value.ends_with(']');
    if (!is_list || value.find('"') != std::string::npos) continue;
    std::vector<std::string> items;
    for (const auto item :
         std::views::split(std::string_view(value).substr(1, value.size() - 2), std::string_view(", ")))
      items.emplace_back(item.begin(), item.end());
    value = recipe::list_text(items, ", ");
    // A column's own name may hold ", ". The digest of the samples still tells which columns were read.
    if (name == "data.prompt" && items.size() > 1) run.ambiguous.push_back(name);
  }
}

// Spells out what such a run did without saying so. Where `auto` means something else today, the key is marked as
// automatic, so that the same command continues the run.
Fingerprint from_version_1(Fingerprint run) {
  const auto value = [&](const char* key, const char* absent) {
    return run.settings.contains(key) ? run.settings.at(key) : absent;
  };
  const auto choose = [&](const char* key, const std::string& chosen) {
    run.settings[key] = chosen;
    run.automatic.emplace_back(key);
  };
  quote_lists(run);
  run.model.insert(0, kOfWindows);
  run.ignores_attention_dropout = true;
  run.settings.try_emplace("objective.name", "cross_entropy");
  const std::string objective = run.settings.at("objective.name");
  const bool has_init = value("lora.init", "none") != "none";
  const bool has_adapter = has_init || value("lora.rank", "0") != "0";

  // Its defaults were fixed values.
  for (const auto& [key, usual] : {std::pair{"train.batch", "16"},
                                   {"optimizer.lr", has_adapter ? "0.0002" : "2.0e-05"},
                                   {"objective.beta", "0.1"},
                                   {"data.template", "none"},
                                   {"data.max_length", "2048"}}) {
    if (value(key, usual) == usual) choose(key, usual);
  }
  if (has_adapter) choose("lora.token_rows", "none");
  if (objective == "regression") choose("objective.label_scale", "1.0");
  const bool has_reference = objective == "dpo" || objective == "ipo" || objective == "hinge";
  if (has_reference && has_init && run.has("objective.reference", "auto")) choose("objective.reference", "base");

  // It heeded fewer of the rows' columns.
  run.samples_may_differ = true;
  run.settings.try_emplace("data.line_breaks", "keep");
  run.settings.try_emplace("data.message_weights", "ignore");
  const std::string rows = value("data.format", "auto");
  const bool found_system_column = rows == "alpaca" || rows == "sharegpt" || rows == "auto";
  if (value("data.system", "auto") == "auto" && !found_system_column) choose("data.system", "none");
  if (value("data.prompt", "auto") != "auto") run.automatic.emplace_back("data.prompt");
  if (objective != "classification" && objective != "regression") choose("data.label", "none");
  choose("data.hold_out", "samples");

  // Its result has the base's template as it was.
  const std::string system = value("data.system_prompt", "none");
  choose("data.default_system", system);
  if (system != "none") run.system_text_to_add = data::unescaped(system);
  return run;
}

// A key that is newer than a run had its default in it. A few came from the clock or from lora.init, and stay unknown.
Fingerprint with_newer_keys(Fingerprint run) {
  const bool has_init = run.settings.contains("lora.init") && !run.has("lora.init", "none");
  // A fingerprint has these two as `auto` resolves them.
  run.settings.try_emplace("optimizer.momentum", "0.9");
  run.settings.try_emplace("optimizer.nesterov", "false");
  for (const recipe::KeyValue& usual : recipe::key_values({})) {
    const bool came_from_adapter = has_init && (usual.key == "lora.rslora" || usual.key == "lora.dropout");
    if (usual.key != "data.date" && !came_from_adapter) run.settings.try_emplace(usual.key, usual.value);
  }
  return run;
}

}  // namespace

Fingerprint migrate(Fingerprint stored, int64_t version) {
  if (version < 2) stored = from_version_1(std::move(stored));
  return with_newer_keys(std::move(stored));
}

recipe::Recipe migrate(const recipe::Recipe& stored, const Fingerprint& migrated) {
  if (!migrated.samples_may_differ) return stored;
  return migrated.recall(stored, [](const std::string& key) {
    return key == "data.system" || key == "data.label" || key == "data.hold_out" || key == "data.line_breaks" ||
           key == "data.message_weights";
  });
}

bool is_earlier_digest_of(const std::string& digest, const WeightsAtHand& weights) {
  return digest.starts_with(kOfWindows) &&
         digest.substr(kOfWindows.size()) == digest_of_windows(weights.settings, weights.files);
}

}  // namespace shardtune::run
