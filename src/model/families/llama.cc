// Llama 2 and 3, and the many models that are published under its type.
#include "model/families/llama.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::llama {
namespace {

AttentionSettings read_attention(const Settings& settings, int64_t hidden) {
  AttentionSettings attention{.heads = settings.size("num_attention_heads")};
  attention.key_heads = settings.size("num_key_value_heads", attention.heads);
  attention.head_dim = settings.size("head_dim", hidden / attention.heads);
  if (attention.heads % attention.key_heads != 0) {
    settings.fail("num_key_value_heads",
                  fmt::format("is {} but must divide the {} heads", attention.key_heads, attention.heads));
  }
  if (attention.head_dim % 2 != 0)
    settings.fail("head_dim", fmt::format("is {} but RoPE needs it even", attention.head_dim));
  return make_attention(hidden, attention.heads, attention.key_heads, attention.head_dim);
}

GatedMlpSettings read_mlp(const Settings& settings, int64_t hidden, const char* activation_key) {
  const int64_t inner = settings.size("intermediate_size");
  const std::string activation = activation_key == nullptr ? "silu" : settings.text(activation_key, "silu");
  const bool is_gelu = activation == "gelu_pytorch_tanh" || activation == "gelu_new";
  if (!is_gelu && activation != "silu" && activation != "swish") {
    settings.fail(activation_key,
                  fmt::format("is \"{}\"; use a model whose activation is silu or gelu_pytorch_tanh", activation));
  }
  return make_mlp("mlp", "", hidden, inner, is_gelu ? ops::Gate::kTanhGelu : ops::Gate::kSilu);
}

// As torch.nn.Embedding takes it: a negative id counts from the end.
int64_t read_padding_id(const Settings& settings, int64_t vocabulary) {
  const Json id = settings.json().value("pad_token_id", Json());
  if (!id.is_number_integer() || id >= vocabulary || id < -vocabulary) return -1;
  return (id.get<int64_t>() + vocabulary) % vocabulary;
}

void build(const Settings& settings, Config& config) {
  LayerSettings layer = read_layer(settings, config);
  const bool has_biases = settings.flag("attention_bias", false);
  layer.set_attention_biases(has_biases, has_biases);
  layer.set_mlp_biases(settings.flag("mlp_bias", false));
  layer.attention.rope = read_rope(settings, config, layer.attention.head_dim);
  for (int64_t i = 0; i < layer.depth; ++i) add_layer(layer, config);
}

GgufModel describe(const Settings& settings, const Config& config) {
  refuse_windows_in_gguf(settings);
  GgufModel model = describe_gguf(settings, config, "llama");
  describe_rope_in_gguf(settings, config, {.llama3 = true, .yarn = true}, model);
  describe_layout_in_gguf(model);
  const AttentionSettings attention = read_attention(settings, config.hidden);
  model.counts_as_70b = config.depth == 80 && attention.key_heads != attention.heads;
  return model;
}

const bool kAdded = add_family({.model_type = "llama",
                                .language_model_class = "LlamaForCausalLM",
                                .classifier_class = "LlamaForSequenceClassification",
                                .build = build,
                                .describe_gguf = describe});

}  // namespace

void LayerSettings::set_attention_biases(bool on_query_key_value, bool on_out) {
  for (Module& module : attention.query_key_value) module.has_bias = on_query_key_value;
  attention.out.has_bias = on_out;
}

void LayerSettings::set_mlp_biases(bool on) {
  for (Module& module : mlp.gate_up) module.has_bias = on;
  mlp.down.has_bias = on;
}

AttentionSettings make_attention(int64_t hidden, int64_t heads, int64_t key_heads, int64_t head_dim) {
  AttentionSettings attention{.heads = heads, .key_heads = key_heads, .head_dim = head_dim};
  attention.query_key_value = {
      Module::linear({"self_attn.q_proj", "attn_q"}, hidden, attention.query_width()),
      Module::linear({"self_attn.k_proj", "attn_k"}, hidden, attention.key_width()),
      Module::linear({"self_attn.v_proj", "attn_v"}, hidden, attention.key_width()),
  };
  attention.query_key_value[0].rotated_head = attention.query_key_value[1].rotated_head = head_dim;
  attention.out = Module::linear({"self_attn.o_proj", "attn_output"}, attention.query_width(), hidden);
  attention.scale = 1 / std::sqrt(static_cast<float>(head_dim));
  return attention;
}

GatedMlpSettings make_mlp(const std::string& path, const std::string& gguf_suffix, int64_t hidden, int64_t inner,
                          ops::Gate gate) {
  return {.gate_up = {Module::linear({path + ".gate_proj", "ffn_gate" + gguf_suffix}, hidden, inner),
                      Module::linear({path + ".up_proj", "ffn_up" + gguf_suffix}, hidden, inner)},
          .down = Module::linear({path + ".down_proj", "ffn_down" + gguf_suffix}, inner, hidden),
          .gate = gate};
}

void read_outline(const Settings& settings, Config& config) {
  config.hidden = settings.size("hidden_size");
  config.max_positions = settings.size("max_position_embeddings", 2048);
  config.padding_id = read_padding_id(settings, config.vocabulary);
  config.ignored_tensors = {".inv_freq"};  // RoPE's frequencies, which old checkpoints store.
  config.attention_dropout = settings.number("attention_dropout", 0);
  if (settings.number("resid_pdrop", 0) > 0)
    settings.fail("resid_pdrop", "asks for dropout on the residual stream; set it to 0");
}

LayerSettings read_layer(const Settings& settings, Config& config, const LayerOptions& options) {
  read_outline(settings, config);
  const int64_t hidden = config.hidden;
  LayerSettings layer{.depth = read_depth(settings, "num_hidden_layers"),
                      .norm_eps = static_cast<float>(settings.number(options.eps_key, 1e-6)),
                      .norm_kind = options.norms,
                      .attention = read_attention(settings, hidden),
                      .mlp = read_mlp(settings, hidden, options.activation_key)};
  layer.attention.residual.before = layer.norm({"input_layernorm", "attn_norm"}, hidden);
  layer.mlp.residual.before = layer.norm({"post_attention_layernorm", "ffn_norm"}, hidden);
  config.final_norm = layer.norm({config.root() + ".norm", "output_norm"}, hidden);
  return layer;
}

void add_layer(const LayerSettings& layer, Config& config, std::shared_ptr<const Block> mlp) {
  if (!mlp) mlp = std::make_shared<GatedMlp>(layer.mlp);
  config.begin_layer().blocks = {std::make_shared<Attention>(layer.attention), std::move(mlp)};
}

void add_layers(LayerSettings layer, const std::vector<int64_t>& windows, Config& config) {
  for (const int64_t window : windows) {
    layer.attention.window = window;
    add_layer(layer, config);
  }
}

std::vector<bool> read_layer_types(const Settings& settings, int64_t depth, const std::string& type,
                                   const std::function<bool(int64_t layer)>& usual) {
  std::vector<bool> has_type;
  if (!settings.has("layer_types")) {
    for (int64_t layer = 0; layer < depth; ++layer) has_type.push_back(usual(layer));
    return has_type;
  }
  const Json& types = settings.json()["layer_types"];
  if (!types.is_array() || std::ssize(types) != depth)
    settings.fail("layer_types", fmt::format("must list a type for each of the {} layers", depth));
  for (const Json& own : types) {
    if (own != type && own != "full_attention")
      settings.fail("layer_types",
                    fmt::format("has {}; use a model with only full_attention and {}", own.dump(), type));
    has_type.push_back(own == type);
  }
  return has_type;
}

std::vector<int64_t> read_windows(const Settings& settings, int64_t depth, int64_t window,
                                  const std::function<bool(int64_t layer)>& slides) {
  std::vector<int64_t> windows;
  for (const bool is_sliding : read_layer_types(settings, depth, "sliding_attention", slides)) {
    if (is_sliding && window == 0 && settings.has("layer_types"))
      settings.fail("layer_types", "has sliding_attention, but no sliding window is in use");
    windows.push_back(is_sliding ? window : 0);
  }
  return windows;
}

int64_t read_window(const Settings& settings) {
  return settings.has("sliding_window") ? settings.size("sliding_window") : 0;
}

std::vector<int64_t> read_upper_windows(const Settings& settings, int64_t depth) {
  const int64_t window = settings.flag("use_sliding_window", false) ? read_window(settings) : 0;
  const double lowest = settings.number("max_window_layers", 28);
  return read_windows(settings, depth, window, [&](int64_t layer) { return static_cast<double>(layer) >= lowest; });
}

void refuse_windows_in_gguf(const Settings& settings) {
  if (settings.flag("use_sliding_window", false))
    settings.fail("use_sliding_window", "is set, which llama.cpp ignores");
  if (settings.json().value("layer_types", Json()).dump().find("sliding_attention") != std::string::npos)
    settings.fail("layer_types", "has layers with a sliding window, which llama.cpp ignores in this architecture");
}

GgufModel describe_outline_in_gguf(const Config& config, std::string architecture) {
  return {std::move(architecture),
          {{"block_count", config.depth},
           {"context_length", config.max_positions},
           {"embedding_length", config.hidden},
           {"attention.layer_norm_rms_epsilon", config.final_norm.eps}}};
}

GgufModel describe_sizes_in_gguf(const Settings& settings, const Config& config, std::string architecture) {
  const AttentionSettings attention = read_attention(settings, config.hidden);
  GgufModel model = describe_outline_in_gguf(config, std::move(architecture));
  model.keys.insert({{"feed_forward_length", settings.size("intermediate_size")},
                     {"attention.head_count", attention.heads},
                     {"attention.head_count_kv", attention.key_heads},
                     {"attention.key_length", attention.head_dim},
                     {"attention.value_length", attention.head_dim},
                     {"rope.dimension_count", attention.head_dim}});
  return model;
}

GgufModel describe_gguf(const Settings& settings, const Config& config, std::string architecture) {
  if (const std::string activation = settings.text("hidden_act", "silu"); activation != "silu" && activation != "swish")
    settings.fail("hidden_act", "is not silu, as llama.cpp needs it");
  return describe_sizes_in_gguf(settings, config, std::move(architecture));
}

void describe_layout_in_gguf(GgufModel& model) {
  model.interleaves_heads = true;
  model.biases = {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"};
}

void limit_context_in_gguf(const Settings& settings, const Config& config, GgufModel& model) {
  const int64_t window = read_window(settings);
  if (window == 0 || window >= config.max_positions) return;
  log::info("Limiting the context to the sliding window of {} tokens, as llama.cpp's {} has none", window,
            model.architecture);
  model.keys["context_length"] = window;
}

void add_one_to_norms_in_gguf(const Config& config, GgufModel& model) {
  const auto add_one = [&](const Module& module) {
    const bool starts_as_zeros = module.start_mean == 0 && module.start_spread == 0;
    if (starts_as_zeros && module.name.gguf.ends_with("_norm"))
      model.pieces[module.name.gguf] = {{.change = [](float weight) { return 1 + weight; }}};
  };
  for (const Layer& layer : config.layers) {
    for (const auto& block : layer.blocks) std::ranges::for_each(block->modules(), add_one);
  }
  add_one(config.final_norm.as_module());
}

void require_both_types_in_gguf(const Settings& settings, const std::vector<bool>& has_other_type) {
  if (std::ranges::count(has_other_type, has_other_type.front()) == std::ssize(has_other_type))
    settings.fail("layer_types", "gives all the layers one type, and llama.cpp needs both in this architecture");
}

int64_t period_in_gguf(const Settings& settings, const std::vector<bool>& has_other_type) {
  require_both_types_in_gguf(settings, has_other_type);
  const int64_t period = std::ranges::find(has_other_type, false) - has_other_type.begin() + 1;
  for (int64_t layer = 0; const bool is_other : has_other_type) {
    if (is_other != (++layer % period != 0))
      settings.fail("layer_types", "must have full_attention in every nth layer and no other, as llama.cpp needs it");
  }
  return period;
}

void describe_windows_in_gguf(const Settings& settings, const std::vector<int64_t>& windows, GgufModel& model) {
  model.keys["attention.sliding_window"] = settings.size("sliding_window");
  model.keys["attention.sliding_window_pattern"] =
      period_in_gguf(settings, std::vector<bool>(windows.begin(), windows.end()));
}

}  // namespace shardtune::model::llama
