// Gemma 4: heads whose size differs by layer, a norm on values, and a factor after each layer. The small ones also
// share keys and values between layers and have embeddings for each layer, and one has experts beside its MLP.
#include <cmath>
#include <map>

#include "model/blocks/layer_embeddings.h"
#include "model/blocks/stream_scale.h"
#include "model/experts/mlp_beside_experts.h"
#include "model/families/experts.h"
#include "model/families/gemma2.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::gemma4 {
namespace {

struct HeadSizes {
  int64_t head_dim = 0;
  int64_t key_heads = 0;
};

// transformers writes `per_layer_config`, and reads the published keys only without that.
HeadSizes read_head_sizes(const Settings& settings, const AttentionSettings& usual, int64_t layer, bool slides) {
  HeadSizes sizes{usual.head_dim, usual.key_heads};
  if (!settings.json().contains("per_layer_config")) {
    if (slides) return sizes;
    const bool has_own_count = settings.flag("attention_k_eq_v", false);
    return {settings.size("global_head_dim", 512),
            has_own_count ? settings.size("num_global_key_value_heads", sizes.key_heads) : sizes.key_heads};
  }
  const Settings all = settings.section("per_layer_config");
  for (const auto& [index, ignored] : all.json().items()) {
    if (std::strtoll(index.c_str(), nullptr, 10) != layer) continue;
    const Settings own = all.section(index);
    for (const auto& [key, value] : own.json().items()) {
      if (key != "head_dim" && key != "num_key_value_heads")
        own.fail(key, "differs by layer; use a model in which it does not");
    }
    sizes = {own.size("head_dim", sizes.head_dim), own.size("num_key_value_heads", sizes.key_heads)};
  }
  return sizes;
}

std::vector<int64_t> read_windows(const Settings& settings, int64_t depth) {
  std::vector<int64_t> windows =
      llama::read_windows(settings, depth, settings.size("sliding_window"), [](int64_t i) { return (i + 1) % 6 != 0; });
  windows.back() = 0;  // transformers insists on it.
  return windows;
}

int64_t read_embedding_width(const Settings& settings, const Config& config) {
  return config.text_family->model_type == "gemma4_unified_text" ? 0
                                                                 : settings.count("hidden_size_per_layer_input", 256);
}

MixtureSettings read_experts(const Settings& settings, const GatedMlpSettings& dense) {
  return experts::read_mixture(settings, dense, {.path = "", .router = "router.proj", .chosen_key = "top_k_experts"});
}

class Builder {
 public:
  Builder(const Settings& settings, Config& config)
      : settings_(settings),
        config_(config),
        layer_(llama::read_layer(settings, config, {.activation_key = "hidden_activation"})),
        is_unified_(config.text_family->model_type == "gemma4_unified_text"),
        windows_(read_windows(settings, layer_.depth)),
        first_taker_(layer_.depth - settings.count("num_kv_shared_layers", 0)),
        embedding_width_(read_embedding_width(settings, config)) {}

  void build() {
    config_.embedding_scale = std::sqrt(static_cast<float>(config_.hidden));
    config_.scales_inside_embedding = true;
    config_.logit_cap = static_cast<float>(settings_.number("final_logit_softcapping", 0));
    if (embedding_width_ > 0) add_embeddings();
    for (int64_t index = 0; index < layer_.depth; ++index) {
      config_.begin_layer().blocks = {std::make_shared<Attention>(attention_of(index))};
      add_feed_forward(index);
      if (embedding_width_ > 0) add_embedding_input(index);
      config_.layers.back().blocks.push_back(
          std::make_shared<StreamScale>(Name{"layer_scalar", "layer_output_scale.weight"}));
    }
  }

 private:
  NormModule norm(Name name) const { return layer_.norm(std::move(name), config_.hidden); }

  void add_embeddings() {
    const int64_t rows = settings_.size("vocab_size_per_layer_input", 262144);
    const int64_t width = layer_.depth * embedding_width_;
    if (rows < config_.vocabulary)
      settings_.fail("vocab_size_per_layer_input", "is below `vocab_size`, so some tokens have no embeddings");
    embeddings_ = add_layer_embeddings(
        {.table = {{"embed_tokens_per_layer", "per_layer_token_embd"}, {rows, width}},
         .projection = Module::linear({"per_layer_model_projection", "per_layer_model_proj"}, config_.hidden, width),
         .norm = layer_.norm({"per_layer_projection_norm", "per_layer_proj_norm"}, embedding_width_)},
        {config_.root()}, config_);
  }

  AttentionSettings attention_of(int64_t index) {
    using enum AttentionSettings::Projected;
    const bool slides = windows_[index] > 0;
    const HeadSizes sizes = read_head_sizes(settings_, layer_.attention, index, slides);
    if (layer_.attention.heads % sizes.key_heads != 0 || sizes.head_dim % 2 != 0)
      settings_.fail("num_attention_heads",
                     fmt::format("must be a multiple of layer {}'s key heads, whose size must be even", index));
    AttentionSettings own =
        llama::make_attention(config_.hidden, layer_.attention.heads, sizes.key_heads, sizes.head_dim);
    for (Module& module : own.query_key_value)
      module.has_bias = own.out.has_bias = settings_.flag("attention_bias", false);
    own.residual = {layer_.attention.residual.before, norm({"post_attention_layernorm", "post_attention_norm"})};
    own.scale = 1;
    own.window = windows_[index];
    own.query_norm = layer_.norm({"self_attn.q_norm", "attn_q_norm"}, sizes.head_dim);
    std::shared_ptr<const Rope>& rope = ropes_[{slides, sizes.head_dim}];
    if (!rope) rope = read_rope_of(settings_, config_, slides ? "sliding_attention" : "full_attention", sizes.head_dim);
    own.rope = rope;

    if (index >= first_taker_) {
      own.projected = kOnlyQueries;
      own.query_key_value.resize(1);
      own.shared = shared_[slides];
      if (!own.shared || own.shared->width != 2 * own.key_width())
        settings_.fail("num_kv_shared_layers",
                       fmt::format("leaves layer {} no earlier one of its kind to share with", index));
      // The published files have them all the same.
      for (const char* idle : {"k_proj", "v_proj", "k_norm", "v_norm"})
        config_.other_parts.push_back(fmt::format("layers.{}.self_attn.{}.", index, idle));
      return own;
    }
    own.key_norm = layer_.norm({"self_attn.k_norm", "attn_k_norm"}, sizes.head_dim);
    own.value_norm = NormModule{{}, sizes.head_dim, layer_.norm_eps, NormModule::Kind::kRmsWithoutGains};
    if (!slides && settings_.flag("attention_k_eq_v", false)) {
      own.projected = kKeysAreValues;
      own.query_key_value.pop_back();
    }
    // It gives, if the next layer of its kind takes.
    const auto next = std::find_if(windows_.begin() + index + 1, windows_.end(),
                                   [&](int64_t window) { return (window > 0) == slides; });
    if (next != windows_.end() && next - windows_.begin() >= first_taker_)
      own.shared = shared_[slides] = SideValue::make(SideValue::Kind::kCached, 2 * own.key_width());
    return own;
  }

  void add_feed_forward(int64_t index) {
    const bool is_double = index >= first_taker_ && settings_.flag("use_double_wide_mlp", false);
    GatedMlpSettings mlp =
        llama::make_mlp("mlp", "", config_.hidden, layer_.mlp.down.inputs() * (is_double ? 2 : 1), layer_.mlp.gate);
    mlp.residual = {norm({"pre_feedforward_layernorm", "ffn_norm"}),
                    norm({"post_feedforward_layernorm", "post_ffw_norm"})};
    if (is_unified_ || !settings_.flag("enable_moe_block", false))
      return config_.layers.back().blocks.push_back(std::make_shared<GatedMlp>(mlp));

    MixtureSettings mixture = read_experts(settings_, mlp);
    mixture.norm = norm({"pre_feedforward_layernorm_2", "pre_ffw_norm_2"});
    mixture.router.holder = Module::Holder::kModule;
    mixture.router_norm = norm({"router.scale", "ffn_gate_inp.scale"});
    mixture.router_norm->holder = Module::Holder::kParameter;
    mixture.rule.logit_scale = 1 / std::sqrt(static_cast<float>(config_.hidden));
    mixture.expert_scales = Module::vector({"router.per_expert_scale", "ffn_down_exps.scale"}, mixture.experts(), 1);
    mixture.sum = SideValue::make(SideValue::Kind::kDifferentiable, config_.hidden, Buffer::Type::kFp32);
    add_mixture(mixture, config_);
    const auto closing =
        std::make_shared<MlpBesideExperts>(mlp, norm({"post_feedforward_layernorm_1", "post_ffw_norm_1"}),
                                           norm({"post_feedforward_layernorm_2", "post_ffw_norm_2"}), mixture.sum);
    config_.layers.push_back({config_.layers.back().name, {closing}});
  }

  void add_embedding_input(int64_t index) {
    config_.layers.back().blocks.push_back(std::make_shared<LayerEmbeddingInput>(
        Residual{.after = norm({"post_per_layer_input_norm", "post_norm"})},
        Module::linear({"per_layer_input_gate", "inp_gate"}, config_.hidden, embedding_width_),
        Module::linear({"per_layer_projection", "proj"}, embedding_width_, config_.hidden), layer_.mlp.gate,
        embeddings_, index));
  }

  const Settings& settings_;
  Config& config_;
  llama::LayerSettings layer_;
  bool is_unified_;
  std::vector<int64_t> windows_;
  int64_t first_taker_;  // The first layer without keys and values of its own.
  int64_t embedding_width_;
  Side embeddings_;
  std::map<std::pair<bool, int64_t>, std::shared_ptr<const Rope>> ropes_;  // By whether it slides, and head size.
  std::map<bool, Side> shared_;
};

Settings with_defaults(Settings settings) {
  settings.add_defaults(Json::parse(R"({"num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0,
      "hidden_activation": "gelu_pytorch_tanh", "rope_parameters": {"sliding_attention": {"rope_theta": 10000},
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}}})"));
  return settings;
}

void build(const Settings& settings, Config& config) { Builder(with_defaults(settings), config).build(); }

// llama.cpp has a head size for each kind of layer, and a number of key heads for each layer.
void describe_attention(const Settings& settings, const Config& config, GgufModel& model) {
  const AttentionSettings usual{.key_heads = std::get<int64_t>(model.keys.at("attention.head_count_kv")),
                                .head_dim = std::get<int64_t>(model.keys.at("attention.key_length"))};
  const std::vector<int64_t> windows = read_windows(settings, config.depth);
  const std::vector<bool> sliding(windows.begin(), windows.end());
  llama::require_both_types_in_gguf(settings, sliding);
  std::map<bool, int64_t> head_dims;  // By whether the layers slide.
  std::vector<int32_t> key_heads;
  for (const int64_t window : windows) {
    const HeadSizes own = read_head_sizes(settings, usual, std::ssize(key_heads), window > 0);
    if (head_dims.try_emplace(window > 0, own.head_dim).first->second != own.head_dim)
      settings.fail("per_layer_config", "gives layers of one kind heads of two sizes, and llama.cpp has one");
    key_heads.push_back(static_cast<int32_t>(own.key_heads));
  }
  for (const std::string key : {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
    model.keys[key] = head_dims.at(false);
    model.keys[key + "_swa"] = head_dims.at(true);
  }
  model.keys["attention.head_count_kv"] = key_heads;
  model.keys["attention.sliding_window"] = settings.size("sliding_window");
  model.keys["attention.sliding_window_pattern"] = sliding;

  const int64_t takers = settings.count("num_kv_shared_layers", 0);
  const int64_t givers = config.depth - takers;
  if (takers > 0 && (givers < 2 || windows[givers - 2] == 0 || windows[givers - 1] > 0))
    settings.fail("num_kv_shared_layers",
                  "must leave a sliding and then a full layer just before those that share, as llama.cpp assumes");
  model.keys["attention.shared_kv_layers"] = takers;

  const Settings rope = settings.section("rope_parameters").section("full_attention");
  const std::shared_ptr<const Rope> full = read_rope_of(settings, config, "full_attention", head_dims.at(false));
  if (full->gain != 1 || full->long_from > 0) rope.fail("rope_type", "is not one that llama.cpp has for Gemma 4");
  model.keys["rope.freq_base"] = rope.positive("rope_theta");
  model.constants["rope_freqs.weight"] = frequency_divisors(full->frequencies, rope.positive("rope_theta"));
  model.keys["rope.freq_base_swa"] = sliding_theta_in_gguf(settings, 10000);
}

GgufModel describe(const Settings& given, const Config& config) {
  const Settings settings = with_defaults(given);
  gemma2::require_gelu_in_gguf(settings);
  GgufModel model = llama::describe_sizes_in_gguf(settings, config, "gemma4");
  describe_attention(settings, config, model);
  std::vector<int32_t> widths(config.depth, static_cast<int32_t>(settings.size("intermediate_size")));
  if (settings.flag("use_double_wide_mlp", false)) {
    for (int32_t& width : std::span(widths).last(settings.count("num_kv_shared_layers", 0))) width *= 2;
  }
  model.keys["feed_forward_length"] = widths;
  model.keys["embedding_length_per_layer_input"] = read_embedding_width(settings, config);
  if (read_embedding_width(settings, config) > 0 &&
      settings.size("vocab_size_per_layer_input", 262144) != config.vocabulary)
    settings.fail("vocab_size_per_layer_input", "differs from `vocab_size`, and llama.cpp has one size for both");
  model.keys["final_logit_softcapping"] = config.logit_cap;
  if (config.has_experts()) experts::describe_in_gguf(read_experts(settings, experts::outline_of_mlp(config)), model);
  return model;
}

const bool kAddedText = add_family({
    .model_type = "gemma4_text",
    .language_model_class = "Gemma4ForCausalLM",
    .defaults = R"({"max_position_embeddings": 131072, "sliding_window": 512, "tie_word_embeddings": true})",
    .build = build,
    .describe_gguf = describe,
    .reads_per_layer_config = true,
});

const bool kAddedUnifiedText = add_family({
    .model_type = "gemma4_unified_text",
    .language_model_class = "Gemma4UnifiedForCausalLM",
    .defaults = R"({"max_position_embeddings": 262144, "sliding_window": 1024, "tie_word_embeddings": true})",
    .build = build,
    .describe_gguf = describe,
    .reads_per_layer_config = true,
});

const bool kAdded = add_family(wrapper_family({
    .model_type = "gemma4",
    .language_model_class = "Gemma4ForConditionalGeneration",
    .defaults = R"({"tie_word_embeddings": true})",
    .text_types = {"gemma4_text"},
}));

const bool kAddedUnified = add_family(wrapper_family({
    .model_type = "gemma4_unified",
    .language_model_class = "Gemma4UnifiedForConditionalGeneration",
    .defaults = R"({"tie_word_embeddings": true})",
    .text_types = {"gemma4_unified_text"},
}));

}  // namespace
}  // namespace shardtune::model::gemma4
