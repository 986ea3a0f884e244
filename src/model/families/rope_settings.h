#pragma once

#include <memory>

#include "model/blocks/rope_table.h"
#include "model/family.h"
#include "model/gguf_model.h"

// RoPE as config.json gives it: transformers 4 writes `rope_theta` and `rope_scaling`, and version 5 puts both in
// `rope_parameters`. `config` must have its `max_positions`. All throw InputError.
namespace shardtune::model {

struct RopeVariants {
  bool partial = false;                // Whether the family heeds `partial_rotary_factor`.
  bool old_names_of_longrope = false;  // "su" and "yarn".
  bool multimodal = false;             // "mrope", which for text is the default.
};
std::shared_ptr<const Rope> read_rope(const Settings& settings, const Config& config, int64_t head_dim,
                                      const RopeVariants& variants = {});

struct RopeByLayerType {
  std::shared_ptr<const Rope> full;
  std::shared_ptr<const Rope> sliding;
};
// `sliding_theta` serves unless `rope_parameters` has one.
RopeByLayerType read_rope_by_layer_type(const Settings& settings, const Config& config, int64_t head_dim,
                                        double sliding_theta);

// The object that has the settings of the layers without a window.
Settings rope_section(const Settings& settings);

// That of one type of layer, from `rope_parameters` alone.
std::shared_ptr<const Rope> read_rope_of(const Settings& settings, const Config& config, const std::string& layer_type,
                                         int64_t head_dim);

// The scalings that one of llama.cpp's architectures computes, beside the linear one.
struct GgufScalings {
  bool llama3 = false;
  bool yarn = false;
  // llama.cpp always truncates YaRN's range. This makes that a warning, for a family whose every release says not to.
  bool untruncated_yarn = false;
  bool longrope = false;
};
// Adds the keys for the RoPE of the layers without a window, and returns its theta. The model's `rope.dimension_count`
// must be the size of a head, and becomes that of the rotated part.
double describe_rope_in_gguf(const Settings& settings, const Config& config, const GgufScalings& scalings,
                             GgufModel& model);

// That of the layers with a window, whose RoPE llama.cpp never scales. `usual` serves unless `rope_parameters` has one.
double sliding_theta_in_gguf(const Settings& settings, double usual);

// What each of theta's own frequencies is divided by to give these. llama.cpp takes some scalings as such a tensor.
std::vector<float> frequency_divisors(const std::vector<float>& frequencies, double theta);

}  // namespace shardtune::model
