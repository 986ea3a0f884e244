// Nemotron-H: each layer is one branch, which is Mamba2, attention without positions, an MLP or a mixture of experts.
// The last two have no gate, and square a ReLU.
#include "model/blocks/recurrent_mixers.h"
#include "model/families/experts.h"

namespace shardtune::model::nemotron_h {
namespace {

constexpr char kMamba = 'M';
constexpr char kAttention = '*';
constexpr char kExperts = 'E';
constexpr char kMlp = '-';

const char* pattern_key(const Settings& settings) {
  return settings.either(settings.either("layers_block_type", "layer_types"), "hybrid_override_pattern");
}

// A letter for each layer.
std::string read_pattern(const Settings& settings) {
  constexpr size_t kMostLayers = 10'000;
  const char* key = settings.either("layers_block_type", "layer_types");
  std::string pattern;
  if (settings.has(key)) {
    for (const Json& type : settings.json()[key]) {
      const bool is_mamba = type == "linear_attention" || type == "mamba";
      const bool attends = type == "full_attention" || type == "attention";
      pattern += is_mamba ? kMamba : attends ? kAttention : type == "moe" ? kExperts : type == "mlp" ? kMlp : '?';
    }
  } else {
    key = "hybrid_override_pattern";
    pattern = settings.text(key);
  }
  if (pattern.empty() || pattern.size() > kMostLayers || pattern.find_first_not_of("M*E-") != pattern.npos)
    settings.fail(
        key, fmt::format("must give from 1 to {} layers, each of Mamba, attention, experts or an MLP", kMostLayers));
  return pattern;
}

void read_rate_limits(const Settings& settings, RecurrentSettings& mamba) {
  const char* const key = settings.either("mamba_dt_limit", "time_step_limit");
  if (!settings.has(key)) return;
  const Json& limits = settings.json()[key];
  const bool is_pair = limits.is_array() && limits.size() == 2 && limits[0].is_number();
  const bool is_open = is_pair && limits[1] == Json{{"__float__", "Infinity"}};
  if (!is_open && !(is_pair && limits[1].is_number() && limits[0] <= limits[1]))
    settings.fail(key, "must be the lowest and the highest time step");
  mamba.lowest_rate = limits[0];
  if (!is_open) mamba.highest_rate = limits[1];
}

RecurrentSettings read_mamba(const Settings& settings, const NormModule& before) {
  const char* const groups_key = settings.either("mamba_n_groups", "n_groups");
  RecurrentSettings own{.residual = {before},
                        .key_heads = settings.size(groups_key, 8),
                        .key_dim = settings.size("ssm_state_size", 128),
                        .value_heads = settings.size("mamba_num_heads", 128),
                        .value_dim = settings.size("mamba_head_dim", 64)};
  if (own.value_heads % own.key_heads != 0)
    settings.fail(groups_key, fmt::format("is {} but must divide the {} heads", own.key_heads, own.value_heads));
  if (settings.text("mamba_hidden_act", "silu") != "silu")
    settings.fail("mamba_hidden_act", "is not silu; use a model with that one");
  const bool has_biases = settings.flag("use_bias", false);
  own.in = {Module::linear({"mixer.in_proj", "ssm_in"}, before.width,
                           own.value_width() + own.convolved_width() + own.value_heads, has_biases)};
  own.convolution = convolution_module({"mixer.conv1d", "ssm_conv1d"}, own.convolved_width(),
                                       settings.size(settings.either("mamba_d_conv", "conv_kernel"), 4),
                                       settings.flag(settings.either("mamba_conv_bias", "use_conv_bias"), true));
  own.log_decay = Module::vector({"mixer.A_log", "ssm_a"}, own.value_heads, 2);
  own.rate_bias = Module::vector({"mixer.dt_bias", "ssm_dt.bias"}, own.value_heads, -4.6F);  // A time step of 0.01.
  own.skip = Module::vector({"mixer.D", "ssm_d"}, own.value_heads, 1);
  own.norm = {{"mixer.norm", "ssm_norm"}, own.value_width(), before.eps};
  own.out = Module::linear({"mixer.out_proj", "ssm_out"}, own.value_width(), before.width, has_biases);
  own.out.takes_adapter = false;  // transformers' fused kernel would skip its adapter, so PEFT refuses one.
  read_rate_limits(settings, own);
  return own;
}

AttentionSettings read_attention(const Settings& settings, const NormModule& before) {
  const int64_t heads = settings.size("num_attention_heads");
  const int64_t key_heads = settings.size("num_key_value_heads", heads);
  const int64_t head_dim = settings.size("head_dim", 128);
  if (heads % key_heads != 0)
    settings.fail("num_key_value_heads", fmt::format("is {} but must divide the {} heads", key_heads, heads));
  if (head_dim % 2 != 0) settings.fail("head_dim", fmt::format("is {} but must be even", head_dim));
  AttentionSettings own = llama::make_attention(before.width, heads, key_heads, head_dim);
  own.residual.before = before;
  const auto move_into_mixer = [](Module& module) { module.name.path.replace(0, module.name.path.find('.'), "mixer"); };
  std::ranges::for_each(own.query_key_value, move_into_mixer);
  move_into_mixer(own.out);
  return own;
}

GatedMlpSettings read_mlp(const Settings& settings, const NormModule& before, const std::string& path,
                          const std::string& gguf_suffix, const char* inner_key) {
  if (settings.text("mlp_hidden_act", "relu2") != "relu2")
    settings.fail("mlp_hidden_act", "is not relu2; use a model with that one");
  GatedMlpSettings mlp =
      llama::make_mlp(path, gguf_suffix, before.width, settings.size(inner_key), ops::Gate::kSquaredRelu);
  mlp.residual.before = before;
  mlp.gate_up = {mlp.gate_up.back()};
  mlp.gate_up[0].has_bias = mlp.down.has_bias = settings.flag("mlp_bias", false);
  return mlp;
}

MixtureSettings read_experts(const Settings& settings, const NormModule& before) {
  if (settings.has("moe_latent_size"))
    settings.fail("moe_latent_size", "gives the experts a narrower input; use a model without it");
  const GatedMlpSettings shared =
      read_mlp(settings, before, "mixer.shared_experts", "_shexp", "moe_shared_expert_intermediate_size");
  MixtureSettings mixture = experts::read_mixture(
      settings, shared, {.path = "mixer", .gate_up = {"up_proj"}, .count_key = "n_routed_experts"});
  experts::read_biased_sigmoid_router(settings, mixture);
  mixture.shared = shared;
  return mixture;
}

void build(const Settings& settings, Config& config) {
  llama::read_outline(settings, config);
  const auto eps = static_cast<float>(settings.number("layer_norm_epsilon", 1e-5));
  const NormModule before{{"norm", "attn_norm"}, config.hidden, eps};
  config.final_norm = {{"model.norm_f", "output_norm"}, config.hidden, eps};
  config.renamings = {{"model.", "backbone."}};
  config.other_parts = {"mtp."};
  config.padding_id = -1;  // transformers trains that row too.
  for (const char kind : read_pattern(settings)) {
    std::vector<std::shared_ptr<const Block>>& blocks = config.begin_layer().blocks;
    if (kind == kMamba) blocks = {std::make_shared<Mamba2>(read_mamba(settings, before))};
    if (kind == kAttention) blocks = {std::make_shared<Attention>(read_attention(settings, before))};
    if (kind == kMlp)
      blocks = {std::make_shared<GatedMlp>(read_mlp(settings, before, "mixer", "", "intermediate_size"))};
    if (kind == kExperts) add_mixture(read_experts(settings, before), config);
  }
}

void describe_mamba(const Settings& settings, const Config& config, GgufModel& model) {
  const RecurrentSettings own = read_mamba(settings, config.final_norm);
  if (own.lowest_rate > 0 || std::isfinite(own.highest_rate))
    settings.fail(settings.either("mamba_dt_limit", "time_step_limit"),
                  "limits the time step, which llama.cpp ignores");
  if (!own.convolution.has_bias)
    settings.fail(settings.either("mamba_conv_bias", "use_conv_bias"), "is false, but llama.cpp needs that bias");
  if (own.value_width() % own.key_dim != 0)
    settings.fail("ssm_state_size",
                  fmt::format("does not divide the heads' {} values, as llama.cpp needs it", own.value_width()));
  model.keys["ssm.conv_kernel"] = own.convolution.shape.back();
  model.keys["ssm.state_size"] = own.key_dim;
  model.keys["ssm.group_count"] = own.key_heads;
  model.keys["ssm.time_step_rank"] = own.value_heads;
  model.keys["ssm.inner_size"] = own.value_width();
  model.pieces["ssm_a"] = {{.change = gguf_decay, .shape = {own.value_heads, 1}}};
  model.pieces["ssm_d"] = {{.shape = {own.value_heads, 1}}};
  model.pieces["ssm_norm"] = {{.shape = {own.key_heads, own.value_width() / own.key_heads}}};
}

// llama.cpp tells the layers apart by which of these two sizes they have: Mamba2 has neither.
GgufModel describe(const Settings& settings, const Config& config) {
  GgufModel model = llama::describe_outline_in_gguf(config, config.has_experts() ? "nemotron_h_moe" : "nemotron_h");
  const std::string pattern = read_pattern(settings);
  if (config.has_experts() && pattern.find(kMlp) != pattern.npos)
    settings.fail(pattern_key(settings), "has both MLPs and experts, and llama.cpp has one or the other");
  if (pattern.find(kMamba) == pattern.npos || pattern.find(kAttention) == pattern.npos)
    settings.fail(pattern_key(settings), "lacks Mamba2 or attention, and llama.cpp needs both");
  const AttentionSettings attention = read_attention(settings, config.final_norm);
  std::vector<int32_t> key_heads;
  std::vector<int32_t> widths;
  for (const char kind : pattern) {
    const char* const key = kind == kExperts ? "moe_intermediate_size" : "intermediate_size";
    widths.push_back(kind == kExperts || kind == kMlp ? static_cast<int32_t>(settings.size(key)) : 0);
    key_heads.push_back(kind == kAttention ? static_cast<int32_t>(attention.key_heads) : 0);
  }
  model.keys["feed_forward_length"] = widths;
  model.keys["attention.head_count_kv"] = key_heads;
  model.keys["attention.head_count"] = attention.heads;
  model.keys["attention.key_length"] = model.keys["attention.value_length"] = attention.head_dim;
  describe_mamba(settings, config, model);
  model.biases = {"ssm_conv1d", "ffn_up", "ffn_down"};
  if (!config.has_experts()) return model;
  const MixtureSettings mixture = read_experts(settings, config.final_norm);
  experts::describe_in_gguf(mixture, model);
  experts::describe_router_in_gguf(mixture, model);
  model.keys["expert_shared_count"] = int64_t{1};
  return model;
}

const bool kAdded = add_family({
    .model_type = "nemotron_h",
    .language_model_class = "NemotronHForCausalLM",
    .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 4096, "n_routed_experts": 8,
                    "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1})",
    .embedding = "model.embeddings",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::nemotron_h
