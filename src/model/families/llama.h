#pragma once

#include <functional>
#include <vector>

#include "model/blocks/attention.h"
#include "model/blocks/gated_mlp.h"
#include "model/family.h"
#include "model/gguf_model.h"

// Most families are Llama with a few changes. Such a family reads Llama's layer, changes it, and adds it at each depth.
namespace shardtune::model::llama {

struct LayerSettings {
  // Of the same kind as the layer's others.
  NormModule norm(Name name, int64_t width) const { return {std::move(name), width, norm_eps, norm_kind}; }

  void set_attention_biases(bool on_query_key_value, bool on_out);
  void set_mlp_biases(bool on);

  int64_t depth = 0;  // How many layers there are.
  float norm_eps = 0;
  NormModule::Kind norm_kind = NormModule::Kind::kRms;
  AttentionSettings attention;
  GatedMlpSettings mlp;
};

struct LayerOptions {
  NormModule::Kind norms = NormModule::Kind::kRms;
  const char* activation_key = "hidden_act";  // Null for a family with an MLP of its own.
  const char* eps_key = "rms_norm_eps";
};

// With no biases, window or RoPE yet. Also sets all of `config` that a family must, but for its layers.
LayerSettings read_layer(const Settings& settings, Config& config, const LayerOptions& options = {});

// Attention with the modules of Llama's, for a family whose layers differ in these sizes.
AttentionSettings make_attention(int64_t hidden, int64_t heads, int64_t key_heads, int64_t head_dim);

// The modules gate_proj, up_proj and down_proj of `path`. `gguf_suffix` follows llama.cpp's usual names.
GatedMlpSettings make_mlp(const std::string& path, const std::string& gguf_suffix, int64_t hidden, int64_t inner,
                          ops::Gate gate);

// Sets all of `config` that a family must, but for its layers and its final norm.
void read_outline(const Settings& settings, Config& config);

// For each layer, whether `layer_types` gives it `type` rather than full_attention; or without those, what `usual`
// says.
std::vector<bool> read_layer_types(const Settings& settings, int64_t depth, const std::string& type,
                                   const std::function<bool(int64_t layer)>& usual);

// As model.layers.N, after those that are there. `mlp`, if given, takes the place of the gated one.
void add_layer(const LayerSettings& layer, Config& config, std::shared_ptr<const Block> mlp = nullptr);

// A layer for each of `windows`, where 0 is none.
void add_layers(LayerSettings layer, const std::vector<int64_t>& windows, Config& config);

// Each layer's window, or 0: by `layer_types` if that is given, and otherwise `window` wherever `slides` says.
std::vector<int64_t> read_windows(const Settings& settings, int64_t depth, int64_t window,
                                  const std::function<bool(int64_t layer)>& slides);

// `sliding_window`, or 0 if it is null.
int64_t read_window(const Settings& settings);

// Qwen's rule: with `use_sliding_window`, the layers from `max_window_layers` up have a window.
std::vector<int64_t> read_upper_windows(const Settings& settings, int64_t depth);

// The keys that every architecture with RMS norms has, and that the config gives alone.
GgufModel describe_outline_in_gguf(const Config& config, std::string architecture);

// The keys that llama.cpp's relatives of Llama share. The second also insists on SiLU, as most of those do.
GgufModel describe_sizes_in_gguf(const Settings& settings, const Config& config, std::string architecture);
GgufModel describe_gguf(const Settings& settings, const Config& config, std::string architecture);

// For llama.cpp's `llama`, and those that it builds alike.
void describe_layout_in_gguf(GgufModel& model);

// Where llama.cpp has no window, it is exact up to the length of the model's, so the context ends there.
void limit_context_in_gguf(const Settings& settings, const Config& config, GgufModel& model);

// llama.cpp's norms multiply by their weight alone, so those with the gains 1 + w get the sum.
void add_one_to_norms_in_gguf(const Config& config, GgufModel& model);

// An architecture of llama.cpp's with two types of layer has a cache for each, and stops if one is never used.
void require_both_types_in_gguf(const Settings& settings, const std::vector<bool>& has_other_type);

// llama.cpp takes `layer_types` as the distance between the layers with full attention, which are false here.
int64_t period_in_gguf(const Settings& settings, const std::vector<bool>& has_other_type);

// Adds the window and its period, for `windows` as `read_windows` gives them.
void describe_windows_in_gguf(const Settings& settings, const std::vector<int64_t>& windows, GgufModel& model);

// For an architecture of llama.cpp's that has no windows.
void refuse_windows_in_gguf(const Settings& settings);

}  // namespace shardtune::model::llama
