#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "data/load.h"
#include "job/model_files.h"
#include "recipe/recipe.h"

namespace shardtune::job {

// The keys that say where the contents behind each digest are, and how they are read.
inline constexpr std::array<std::string_view, 7> kDataPathKeys = {
    "data.train",     "data.validation",  "data.template",       "data.encoding",
    "data.delimiter", "data.line_breaks", "data.message_weights"};
inline constexpr std::array<std::string_view, 2> kModelPathKeys = {"model", "lora.init"};

// What tells one run from another. Run folders and checkpoints store it, so its digests must never change.
struct Fingerprint {
  // Throws InputError, naming `origin`.
  static Fingerprint from_json(const Json& json, const std::string& origin);
  Json to_json() const;

  void set_recipe(const recipe::Recipe& recipe);
  bool has(const std::string& key, const std::string& value) const {
    return settings.contains(key) && settings.at(key) == value;
  }

  // `recipe` with this run's values for those of `keys` that it leaves on auto.
  recipe::Recipe fill(const recipe::Recipe& recipe, std::initializer_list<std::string_view> keys) const;

  // Why `later` cannot continue this run, as in "has optimizer.lr 0.001, not 0.01". It may have more steps, and other
  // values for the `ignored` keys.
  std::optional<std::string> obstacle_to(const recipe::Recipe& later, int64_t later_steps,
                                         std::span<const std::string_view> ignored) const;

  std::map<std::string, std::string> settings;  // Every key, resolved.
  int64_t steps = 0;
  int ranks = 0;
  std::string data;
  std::string model;
  std::vector<std::string> classes;  // Of a classification, by index.
};

std::string digest(const data::LoadedData& data);

// Of config.json and of evenly spaced windows of each tensor, so that it takes moments for any model.
std::string digest(const ModelSettings& settings, const ModelFiles& files);

// A run from before data.line_breaks and data.message_weights kept every CR and trained every answer, and must get the
// same samples again.
recipe::Recipe with_reading_of(recipe::Recipe recipe, const Fingerprint& earlier);

}  // namespace shardtune::job
