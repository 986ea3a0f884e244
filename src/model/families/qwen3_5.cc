// Qwen3-Next and Qwen3.5: Gated DeltaNet in three layers of four, gated attention in the rest, and norms with the gains
// 1 + w. Those with experts also have a shared one behind a gate.
#include <iterator>

#include "model/blocks/recurrent_mixers.h"
#include "model/families/experts.h"
#include "model/families/qwen3.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::qwen3_5 {
namespace {

RecurrentSettings read_heads(const Settings& settings) {
  return {.key_heads = settings.size("linear_num_key_heads", 16),
          .key_dim = settings.size("linear_key_head_dim", 128),
          .value_heads = settings.size("linear_num_value_heads", 32),
          .value_dim = settings.size("linear_value_head_dim", 128)};
}

std::vector<bool> read_linear_layers(const Settings& settings, int64_t depth) {
  const auto is_usually_linear = [&](int64_t i) { return (i + 1) % settings.size("full_attention_interval", 4) != 0; };
  return llama::read_layer_types(settings, depth, "linear_attention", is_usually_linear);
}

RecurrentSettings read_delta_net(const Settings& settings, const llama::LayerSettings& layer, int64_t hidden,
                                 bool is_next) {
  RecurrentSettings own = read_heads(settings);
  own.residual = layer.attention.residual;
  if (own.value_heads % own.key_heads != 0)
    settings.fail("linear_num_key_heads",
                  fmt::format("is {} but must divide the {} value heads", own.key_heads, own.value_heads));
  if (layer.mlp.gate != ops::Gate::kSilu) settings.fail("hidden_act", "is not silu; use a model with that one");
  const auto linear = [&](const std::string& name, const char* gguf, int64_t outputs) {
    return Module::linear({"linear_attn.in_proj_" + name, gguf}, hidden, outputs);
  };
  own.in = {linear("qkv", "attn_qkv", own.convolved_width()), linear("z", "attn_gate", own.value_width()),
            linear("b", "ssm_beta", own.value_heads), linear("a", "ssm_alpha", own.value_heads)};
  if (is_next)
    own.in = {linear("qkvz", "ssm_in", own.convolved_width() + own.value_width()),
              linear("ba", "ssm_ba", 2 * own.value_heads)};
  own.convolution = convolution_module({"linear_attn.conv1d", "ssm_conv1d"}, own.convolved_width(),
                                       settings.size("linear_conv_kernel_dim", 4), /*has_bias=*/false);
  own.log_decay = Module::vector({"linear_attn.A_log", "ssm_a"}, own.value_heads, 2);
  own.rate_bias = Module::vector({"linear_attn.dt_bias", "ssm_dt.bias"}, own.value_heads, 1);
  own.norm = {{"linear_attn.norm", "ssm_norm"}, own.value_dim, layer.norm_eps};
  own.out = Module::linear({"linear_attn.out_proj", "ssm_out"}, own.value_width(), hidden);
  return own;
}

MixtureSettings read_experts(const Settings& settings, const GatedMlpSettings& dense, int64_t hidden, bool is_next) {
  MixtureSettings mixture = experts::read_mixture(settings, dense, {});
  mixture.rule.renormalises = !is_next || settings.flag("norm_topk_prob", true);
  mixture.shared = llama::make_mlp("mlp.shared_expert", "_shexp", hidden,
                                   settings.size("shared_expert_intermediate_size", 512), dense.gate);
  mixture.shared_gate = Module::linear({"mlp.shared_expert_gate", "ffn_gate_inp_shexp"}, hidden, 1);
  mixture.shared_gate->is_router = true;
  return mixture;
}

void build(const Settings& settings, Config& config) {
  const bool is_next = config.text_family->model_type == "qwen3_next";
  llama::LayerSettings layer = qwen3::read_layer(settings, config, NormModule::Kind::kRmsFromOne);
  layer.mlp.residual.before = layer.norm({"post_attention_layernorm", "post_attention_norm"}, config.hidden);
  layer.attention.projected = AttentionSettings::Projected::kGatesByHead;
  layer.attention.query_key_value.front().shape.front() *= 2;
  const std::shared_ptr<const Block> attention = std::make_shared<Attention>(layer.attention);
  const auto delta_net =
      std::make_shared<GatedDeltaNet>(read_delta_net(settings, layer, config.hidden, is_next), is_next);
  const bool has_experts = config.text_family->model_type != "qwen3_5_text";
  const MixtureSettings mixture =
      has_experts ? read_experts(settings, layer.mlp, config.hidden, is_next) : MixtureSettings();

  for (const bool is_linear : read_linear_layers(settings, layer.depth)) {
    const bool is_sparse = has_experts && (!is_next || experts::is_sparse_in_qwen(settings, config.depth));
    experts::add_layer(is_linear ? delta_net : attention, is_sparse ? &mixture : nullptr, layer.mlp, config);
  }
  // A text model that was taken out of its wrapper is saved under the wrapper's names.
  if (!is_next && !config.is_wrapped()) config.renamings = {{"model.", "model.language_model."}};
  config.other_parts = {"mtp.", "model.visual."};
}

// Qwen3-Next has [q | k | v | z] for each key head in turn, and llama.cpp has [all q | all k | all v] and [all z].
void separate_projections(const RecurrentSettings& own, GgufModel& model) {
  const int64_t values = own.value_width() / own.key_heads;
  std::vector<int64_t> order;
  int64_t first = 0;
  for (const int64_t width : {own.key_dim, own.key_dim, values, values}) {
    for (int64_t head = 0; head < own.key_heads; ++head)
      std::ranges::copy(gguf_range(head * 2 * (own.key_dim + values) + first, width), std::back_inserter(order));
    first += width;
  }
  const auto gates = order.begin() + own.convolved_width();
  model.pieces["ssm_in"] = {{"attn_qkv", {order.begin(), gates}}, {"attn_gate", {gates, order.end()}}};
  model.pieces["ssm_a"] = {{.change = gguf_decay}};
}

// Qwen3.5 gives each key head a run of value heads, and llama.cpp deals those out to the key heads in turn.
void deal_out_value_heads(const RecurrentSettings& own, GgufModel& model) {
  const auto dealt = [&](int64_t before, int64_t size) {
    std::vector<int64_t> order = gguf_range(0, before);
    for (int64_t i = 0; i < own.value_heads; ++i) {
      const int64_t head = i % own.key_heads * (own.value_heads / own.key_heads) + i / own.key_heads;
      std::ranges::copy(gguf_range(before + head * size, size), std::back_inserter(order));
    }
    return order;
  };
  for (const char* name : {"attn_qkv", "ssm_conv1d"})
    model.pieces[name] = {{.outputs = dealt(2 * own.key_width(), own.value_dim)}};
  for (const char* name : {"ssm_alpha", "ssm_beta", "ssm_dt.bias"}) model.pieces[name] = {{.outputs = dealt(0, 1)}};
  model.pieces["ssm_a"] = {{.outputs = dealt(0, 1), .change = gguf_decay}};
  model.pieces["attn_gate"] = {{.outputs = dealt(0, own.value_dim)}};
  model.pieces["ssm_out"] = {{.inputs = dealt(0, own.value_dim)}};
}

GgufModel describe(const Settings& settings, const Config& config) {
  const bool is_next = config.text_family->model_type == "qwen3_next";
  GgufModel model = llama::describe_gguf(settings, config,
                                         is_next                ? "qwen3next"
                                         : config.has_experts() ? "qwen35moe"
                                                                : "qwen35");
  describe_rope_in_gguf(settings, config, {.yarn = true}, model);
  llama::add_one_to_norms_in_gguf(config, model);
  const RecurrentSettings own = read_heads(settings);
  if (own.value_dim != own.key_dim)
    settings.fail("linear_value_head_dim", "differs from `linear_key_head_dim`, and llama.cpp has one size for both");
  model.keys["full_attention_interval"] = llama::period_in_gguf(settings, read_linear_layers(settings, config.depth));
  model.keys["ssm.conv_kernel"] = settings.size("linear_conv_kernel_dim", 4);
  model.keys["ssm.state_size"] = own.key_dim;
  model.keys["ssm.group_count"] = own.key_heads;
  model.keys["ssm.time_step_rank"] = own.value_heads;
  model.keys["ssm.inner_size"] = own.value_width();
  if (is_next) {
    experts::refuse_dense_layers_in_gguf(settings, config);
    separate_projections(own, model);
  } else {
    deal_out_value_heads(own, model);
    // The pairs take an image's three coordinates in turn. For text those are all the position, and the fourth is 0.
    const auto pairs = static_cast<int32_t>(std::get<int64_t>(model.keys.at("rope.dimension_count")) / 2);
    model.keys["rope.dimension_sections"] = std::vector<int32_t>{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0};
  }
  if (!config.has_experts()) return model;
  const MixtureSettings mixture = read_experts(settings, experts::outline_of_mlp(config), config.hidden, is_next);
  experts::require_renormalising_in_gguf(settings, mixture);
  experts::describe_in_gguf(mixture, model);
  return model;
}

const bool kAddedNext = add_family({
    .model_type = "qwen3_next",
    .language_model_class = "Qwen3NextForCausalLM",
    .classifier_class = "Qwen3NextForSequenceClassification",
    .defaults =
        R"({"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
                    "intermediate_size": 5632, "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512})",
    .build = build,
    .describe_gguf = describe,
});

const bool kAddedText = add_family({
    .model_type = "qwen3_5_text",
    .language_model_class = "Qwen3_5ForCausalLM",
    .classifier_class = "Qwen3_5TextForSequenceClassification",
    .defaults =
        R"({"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25})",
    .build = build,
    .describe_gguf = describe,
});

// It has no dense MLP, but Llama's layer is read with one.
const bool kAddedTextWithExperts = add_family({
    .model_type = "qwen3_5_moe_text",
    .language_model_class = "Qwen3_5MoeForCausalLM",
    .defaults =
        R"({"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
                    "intermediate_size": 1, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512})",
    .build = build,
    .describe_gguf = describe,
});

const bool kAddedWrapper = add_family(wrapper_family({
    .model_type = "qwen3_5",
    .language_model_class = "Qwen3_5ForConditionalGeneration",
    .classifier_class = "Qwen3_5ForSequenceClassification",
    .text_types = {"qwen3_5_text"},
}));

const bool kAddedWrapperWithExperts = add_family(wrapper_family({
    .model_type = "qwen3_5_moe",
    .language_model_class = "Qwen3_5MoeForConditionalGeneration",
    .text_types = {"qwen3_5_moe_text"},
}));

}  // namespace
}  // namespace shardtune::model::qwen3_5
