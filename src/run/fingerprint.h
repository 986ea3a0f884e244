#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "data/load.h"
#include "plan/model_files.h"
#include "plan/plan.h"

namespace shardtune::run {

// The keys that say where the contents behind each digest are, and how they are read.
inline constexpr std::array<std::string_view, 8> kDataPathKeys = {
    "data.train",     "data.validation", "data.template",    "data.encoding",
    "data.delimiter", "data.sheet",      "data.line_breaks", "data.message_weights"};
inline constexpr std::array<std::string_view, 2> kModelPathKeys = {"model", "lora.init"};
inline constexpr std::array<std::string_view, 3> kTeacherPathKeys = {"objective.teacher", "objective.teacher_revision",
                                                                     "objective.teacher_adapter"};

// The keys whose `auto` is resolved when a run begins, and means that value from then on.
inline constexpr std::array<std::string_view, 9> kChosenOnceKeys = {
    "data.default_system", "data.thinking",         "data.template", "train.batch",    "objective.beta",
    "objective.reference", "objective.label_scale", "optimizer.lr",  "lora.token_rows"};

// Whether a run's recipe.yaml leaves such a key on auto all the same. A copy of it may get other data or another model,
// for which the run's choice would be wrong.
bool is_chosen_anew_in_copy(std::string_view key);

// The starting weights as they are in their files now.
struct WeightsAtHand {
  static WeightsAtHand of(const planning::ModelSettings& settings, const planning::ModelFiles& files,
                          bool from_scratch);

  const planning::ModelSettings& settings;
  const planning::ModelFiles& files;
  std::string base;   // The digest of the base,
  std::string model;  // and of the base and lora.init together.
};

// What tells one run from another. Run folders and checkpoints store it, so its digests must never change.
struct Fingerprint {
  // Migrates one that was stored in an earlier `version` of those formats. Throws InputError, naming `origin`.
  static Fingerprint from_json(const Json& json, int64_t version, const std::string& origin);
  Json to_json() const;

  bool has(const std::string& key, const std::string& value) const {
    return settings.contains(key) && settings.at(key) == value;
  }

  bool started_from(const WeightsAtHand& weights) const;

  // `start` with this run's values for the `wanted` keys.
  recipe::Recipe recall(recipe::Recipe start, const std::function<bool(const std::string&)>& wanted) const;

  // Likewise, for those of `keys` that `request` leaves on auto.
  recipe::Recipe fill(const recipe::Recipe& request, const std::vector<std::string>& keys) const;

  // Why `later` cannot continue this run, as in "has optimizer.lr 0.001, not 0.01". It may have more steps, and other
  // values for the `ignored` keys.
  std::optional<std::string> obstacle_to(const recipe::Recipe& later, int64_t later_steps,
                                         std::span<const std::string_view> ignored) const;

  std::map<std::string, std::string> settings;  // Every key, resolved. One that is absent is unknown.
  int64_t steps = 0;
  int ranks = 0;
  std::string data;
  std::string model;                       // Of the base and lora.init together.
  std::vector<std::string> classes;        // Of a classification, by index.
  std::vector<std::string> automatic;      // The keys whose values `auto` chose, once and for all.
  std::string base;                        // Empty if it is unknown, like the next.
  std::string format;                      // Of the tokenizer and the template.
  bool ignores_attention_dropout = false;  // Whatever config.json asks for.
  std::string teacher;                     // Of its weights and its adapter, or empty if there is none.

  // Only the migration sets these, and they are not stored.
  bool samples_may_differ = false;     // The same files and settings need not give the run's samples again.
  std::vector<std::string> ambiguous;  // Keys whose stored values can be read in more than one way.
  std::string system_text_to_add;      // The run was trained with it, and its result's template lacks it.
};

std::map<std::string, std::string> settings_of(const planning::Plan& plan);

std::string digest(const data::LoadedData& data);
std::string digest(const data::ChatFormat& format);

// Empty without one. Its weights must be at hand. Throws InputError if its adapter was trained on another base.
std::string digest_of_teacher(const planning::Training& training);

}  // namespace shardtune::run
