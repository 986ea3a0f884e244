#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "model/block.h"

namespace shardtune::model {

class Settings;
struct Family;

inline constexpr const char* kHeadModule = "lm_head";
inline constexpr const char* kScoreModule = "score";

// A linear head for classification or regression, in place of the one over the vocabulary.
struct ScoreHead {
  int64_t outputs = 0;              // 0 for a language model.
  std::vector<std::string> labels;  // One for each output, or none.
  std::string problem;              // transformers' `problem_type`, or empty.
  bool is_new = false;              // Not from the files.
  double scale = 1;                 // While it is trained, its weights are those of the files divided by this.
};

// transformers renames tensors as it loads them. Both are starts of names, or if they begin with a dot, any parts.
struct Renaming {
  std::string in_model;
  std::string in_files;
};

// What `quantization_config` says. The files have the last word.
struct PublishedCode {
  bool covers(const Module& module) const;

  ops::Code code;
  std::vector<std::string> exceptions;  // Paths of modules, or of those around them.
};

// A model as its config.json describes it: an embedding, layers of blocks, a final norm and a head.
struct Config {
  // Both throw InputError for settings that are damaged or describe something else.
  static Config read(const fs::path& file);
  static Config from(Settings settings);

  // Those of the layers, each once and with its whole names, in order.
  std::vector<Module> layer_modules() const;
  std::string embedding_module() const;
  std::string root() const;  // The path of the module that has the embedding and the layers, as in "model".

  // The names that a file may have for a tensor or a module, its own first.
  std::vector<std::string> spellings(const std::string& name) const;

  // Whether a tensor of the files that is no parameter belongs to the model all the same, and so to its result.
  bool is_other_part(const std::string& name) const;

  bool has_experts() const { return routed_share > 0; }
  bool is_wrapped() const { return text_family != family; }

  // Starts the next of transformers' layers, as model.layers.N.
  Layer& begin_layer();

  std::vector<const Rope*> ropes() const;  // Each once.
  int64_t position_limit() const;          // The most tokens that a text can have, or 0 if there is no such limit.

  const Family* family = nullptr;
  const Family* text_family = nullptr;  // Another one, if `family` wraps a text model beside those for images or sound.

  // The family sets these.
  int64_t hidden = 0;
  int64_t max_positions = 0;  // What it was trained for.
  std::vector<Layer> layers;
  int64_t depth = 0;        // How many layers transformers counts.
  double routed_share = 0;  // Of a mixture's experts, that which a token takes.
  NormModule final_norm;
  float embedding_norm_eps = 0;  // Unless 0, a row that is looked up goes through an RMSNorm without gains.
  float embedding_scale = 1;
  // Whether transformers multiplies inside the embedding's module, and so in the compute type and before NEFTune's
  // noise.
  bool scales_inside_embedding = false;
  float logit_scale = 1;
  float logit_cap = 0;                       // Unless 0, a logit x becomes cap tanh(x / cap).
  int64_t padding_id = -1;                   // Looking this token up gives the embedding no gradient.
  std::vector<std::string> ignored_tensors;  // The ends of names in the files that stand for no parameter.
  std::vector<std::string> other_parts;      // Parts of the names of tensors that are kept, though not computed with.
  std::vector<Renaming> renamings;
  bool can_add_tokens = true;
  std::vector<std::string> unapplied_keys;  // Those that ask for a dropout which training leaves out.

  int64_t vocabulary = 0;
  int64_t added_rows = 0;  // How many of the vocabulary's last rows the files lack.
  bool tied = false;
  ScoreHead head;
  double attention_dropout = 0;
  double initializer_range = 0;
  ops::DType stored = ops::DType::kF32;  // What the file says of the weights, which have the last word.
  std::optional<PublishedCode> published;
};

// The settings of a family's text model, with the defaults of its type, which is returned too.
std::pair<Settings, const Family*> text_model_of(const Settings& settings, const Family& family);

// `module` of `layer`, with its whole names.
Module within(const Layer& layer, Module module);

}  // namespace shardtune::model
