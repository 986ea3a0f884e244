#pragma once

#include <span>

#include "recipe/foreign/translation.h"

namespace shardtune::recipe::foreign {

// One of torchtune's training programs.
struct TuneRecipe {
  std::string_view name;
  bool lora;
  bool preference;
  bool distributed;
  bool distills = false;
};

std::span<const TuneRecipe> tune_recipes();

// By its name, or by that of its Python file or module. Throws InputError.
const TuneRecipe& find_tune_recipe(const std::string& name);

// Applies `~a.b` and `a.b=value` as `tune run` does. Throws InputError.
void apply_tune_override(Settings& settings, const std::string& text);

// Without a `recipe`, the config's model and loss say what it is for.
void translate_torchtune(Translation& keys, const TuneRecipe* recipe, int ranks);

// Its tokenizer and data sets.
void translate_torchtune_data(Translation& keys);

// Whether the key is inside a component, where torchtune refuses an unknown one too.
bool is_tune_argument(std::string_view path);

// The last part of a section's _component_, as in AdamW.
std::string component_name(const Value& component);

}  // namespace shardtune::recipe::foreign
