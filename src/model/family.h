#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model/config.h"
#include "model/settings_file.h"

// A family is one of transformers' model types. Each is one file in families/, which adds itself here as the program
// starts. docs/adding-a-family.md is the guide.
namespace shardtune::model {

struct GgufModel;

struct Family {
  std::string_view model_type;
  std::string_view language_model_class;  // Empty for a text model that transformers has only inside a wrapper.
  std::string_view classifier_class;      // Empty if transformers has none.
  std::string_view defaults = "{}";       // In JSON, for the keys that config.json lacks.
  std::string_view embedding = "model.embed_tokens";

  // Sets its part of the config, which has the rest already. Throws InputError for what the blocks cannot compute.
  void (*build)(const Settings& settings, Config& config) = nullptr;

  // Null if the family is not written as GGUF. Throws InputError for what llama.cpp would compute otherwise.
  GgufModel (*describe_gguf)(const Settings& settings, const Config& config) = nullptr;

  // For a wrapper, the types that its text model may have, the usual one first. See `wrapper_family`.
  std::vector<std::string_view> text_types;
  bool reads_per_layer_config = false;
};

// Completes a model that also reads images or sound, and has a text model in `text_config`. That is what is trained,
// and what describes it as GGUF. Its own `build`, if it has one, runs after the text model's.
Family wrapper_family(Family family);

// The number of layers that `key` gives. Throws InputError for more than any real model has, before they are built.
int64_t read_depth(const Settings& settings, const std::string& key);

// Returns true, so that it can initialise a constant.
bool add_family(const Family& family);

// Null if there is none. A family with a block in ATen comes with base/torch_library.h, which this loads if it must.
const Family* find_family(std::string_view model_type);

// Those that a model's config.json may have, sorted.
std::vector<std::string_view> model_types();

}  // namespace shardtune::model
