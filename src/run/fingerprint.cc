#include "run/fingerprint.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/json.h"
#include "base/quantity.h"
#include "crypto/sha256.h"
#include "run/migration.h"
#include "run/model_digest.h"

namespace shardtune::run {
namespace {

template <typename T>
void add(crypto::Sha256& hash, std::span<T> values) {
  hash.add({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

}  // namespace

bool is_chosen_anew_in_copy(std::string_view key) {
  return key == "data.default_system" || key == "data.thinking" || key == "lora.token_rows";
}

WeightsAtHand WeightsAtHand::of(const planning::ModelSettings& settings, const planning::ModelFiles& files,
                                bool from_scratch) {
  const std::string base = digest_of_model(settings.source.folder(), /*with_weights=*/!from_scratch);
  const std::optional<fs::path>& adapter = settings.adapter_folder;
  return {settings, files, base, adapter ? base + "+" + digest_of_adapter(*adapter) : base};
}

Fingerprint Fingerprint::from_json(const Json& json, int64_t version, const std::string& origin) {
  try {
    return migrate(
        {json.at("recipe").get<std::map<std::string, std::string>>(), json.at("steps"), json.at("ranks"),
         json.at("data"), json.at("model"), json.value("classes", std::vector<std::string>()),
         json.value("automatic", std::vector<std::string>()), json.value("base", ""), json.value("format", ""),
         json.value("ignores_attention_dropout", false), json.value("teacher", "")},
        version);
  } catch (const Json::exception& error) {
    throw InputError("{} is damaged: {}; restore it, or choose a new output", origin, json_error_text(error));
  }
}

Json Fingerprint::to_json() const {
  Json json = {{"steps", steps}, {"ranks", ranks},   {"data", data},           {"model", model},
               {"base", base},   {"format", format}, {"automatic", automatic}, {"recipe", settings}};
  if (!classes.empty()) json["classes"] = classes;
  if (!teacher.empty()) json["teacher"] = teacher;
  if (ignores_attention_dropout) json["ignores_attention_dropout"] = true;
  return json;
}

bool Fingerprint::started_from(const WeightsAtHand& weights) const {
  return model == weights.model || is_earlier_digest_of(model, weights);
}

recipe::Recipe Fingerprint::recall(recipe::Recipe start, const std::function<bool(const std::string&)>& wanted) const {
  for (const auto& [key, value] : settings) {
    if (wanted(key)) recipe::assign(start, fmt::format("{}={}", key, value));
  }
  return start;
}

recipe::Recipe Fingerprint::fill(const recipe::Recipe& request, const std::vector<std::string>& keys) const {
  std::set<std::string> open;
  for (const recipe::KeyValue& entry : recipe::key_values(request)) {
    if (entry.value == "auto" && std::ranges::count(keys, entry.key) > 0) open.insert(entry.key);
  }
  return recall(request, [&](const std::string& key) { return open.contains(key); });
}

std::optional<std::string> Fingerprint::obstacle_to(const recipe::Recipe& later, int64_t later_steps,
                                                    std::span<const std::string_view> ignored) const {
  for (const recipe::KeyValue& entry : recipe::key_values(later)) {
    const bool is_known = settings.contains(entry.key) && std::ranges::count(ambiguous, entry.key) == 0;
    const bool must_agree = is_known && !entry.may_change && std::ranges::count(ignored, entry.key) == 0;
    if (must_agree && settings.at(entry.key) != entry.value)
      return fmt::format("has {} {}, not {}", entry.key, settings.at(entry.key), entry.value);
  }
  if (later_steps >= steps) return std::nullopt;
  return fmt::format("has {}, and {} may be raised but not lowered", counted(steps, "step"),
                     later.train.steps ? "train.steps" : "train.epochs");
}

std::map<std::string, std::string> settings_of(const planning::Plan& plan) {
  std::map<std::string, std::string> settings;
  for (const recipe::KeyValue& entry : recipe::key_values(planning::as_recipe(plan))) settings[entry.key] = entry.value;
  return settings;
}

std::string digest(const data::LoadedData& data) {
  crypto::Sha256 hash;
  for (const data::Dataset* set : {&data.train, data.validation ? &*data.validation : nullptr}) {
    for (int64_t index = 0; set != nullptr && index < set->size(); ++index) {
      for (int64_t which = 0; which < set->sequences_per_sample(); ++which) {
        const data::Sample sample = set->sequence(index, which);
        hash.add(fmt::format("{}:", sample.size()));
        add(hash, sample.input_ids);
        add(hash, sample.labels);
      }
      if (set->is_labelled())
        hash.add(fmt::format("={};", fmt::join(set->targets(index), ",")));
      else
        hash.add(set->attachment(index));
    }
    hash.add("end");
  }
  for (const std::string& name : data.train.classes()) hash.add(fmt::format("{}:{}", name.size(), name));
  for (size_t i = 0; const data::MixEntry& entry : data.resolved.mix) {
    const int64_t size = data.train.part_sizes()[i++];
    if (entry.weight != 1) hash.add(fmt::format("{}:{}x{};", i, size, entry.weight));
  }
  return hash.finish();
}

std::string digest(const data::ChatFormat& format) {
  crypto::Sha256 hash;
  hash.add(planning::digest_of_tokenizer(format) + format.template_source());
  return hash.finish();
}

std::string digest_of_teacher(const planning::Training& training) {
  if (!training.second || !training.second->is_teacher()) return "";
  const planning::ModelSettings& teacher = training.second->settings;
  std::string base = digest_of_model(teacher.source.folder());
  if (!teacher.adapter_folder) return base;
  check_adapter_base(*teacher.adapter_folder, teacher.source.folder(), teacher.source.name());
  return base + "+" + digest_of_adapter(*teacher.adapter_folder);
}

}  // namespace shardtune::run
