#include "model/families/experts.h"

#include "model/adapter.h"

namespace shardtune::model::experts {

MixtureSettings read_mixture(const Settings& settings, const GatedMlpSettings& dense, const Layout& layout) {
  constexpr int64_t kMostExperts = 4096;
  const char* const count_key = settings.either("num_local_experts", layout.count_key);
  const int64_t count = settings.size(count_key);
  if (count > kMostExperts)
    settings.fail(count_key, fmt::format("is {} but must be from 1 to {}", count, kMostExperts));
  const int64_t hidden = dense.down.outputs();
  const int64_t inner = settings.size(layout.inner_key);
  const std::string prefix = layout.path.empty() ? "" : layout.path + ".";
  const bool is_gated = layout.gate_up.size() == 2;
  MixtureSettings mixture{
      .norm = dense.residual.before.value_or(NormModule()),
      .router = Module::linear({prefix + layout.router, "ffn_gate_inp"}, hidden, count),
      .chosen = settings.size(layout.chosen_key),
      .up = Module::stack(
          {prefix + "experts." + (is_gated ? kGateUpStack : "up_proj"), is_gated ? "ffn_gate_up_exps" : "ffn_up_exps"},
          count, hidden, is_gated ? 2 * inner : inner, layout.gate_up),
      .down = Module::stack({prefix + "experts." + kDownStack, "ffn_down_exps"}, count, inner, hidden, {layout.down}),
      .gate = dense.gate};
  mixture.router.holder = Module::Holder::kOwnClass;
  mixture.router.is_router = true;
  mixture.router.is_usual_target = false;
  if (mixture.chosen > count)
    settings.fail(layout.chosen_key, fmt::format("is {}, but there are only {} experts", mixture.chosen, count));
  return mixture;
}

void read_groups(const Settings& settings, int64_t group_leaders, MixtureSettings& mixture) {
  ops::RoutingRule& rule = mixture.rule;
  rule.groups = settings.size("n_group");
  rule.open_groups = settings.size("topk_group");
  rule.group_leaders = group_leaders;
  const int64_t size = mixture.experts() / rule.groups;
  if (mixture.experts() % rule.groups != 0 || size < group_leaders) {
    settings.fail("n_group", fmt::format("is {} but must cut the {} experts into equal groups of at least {}",
                                         rule.groups, mixture.experts(), group_leaders));
  }
  if (rule.open_groups > rule.groups || rule.open_groups * size < mixture.chosen) {
    settings.fail("topk_group", fmt::format("is {} but must be at most `n_group`, and leave {} experts to choose",
                                            rule.open_groups, mixture.chosen));
  }
}

void read_biased_sigmoid_router(const Settings& settings, MixtureSettings& mixture) {
  mixture.rule = {.score = ops::RoutingRule::Score::kSigmoid,
                  .renormalises = settings.flag("norm_topk_prob", true),
                  .eps = 1e-20F,
                  .scale = static_cast<float>(settings.positive("routed_scaling_factor", 1))};
  read_groups(settings, /*group_leaders=*/2, mixture);
  mixture.choice_bias = Module::vector({mixture.router.name.path + ".e_score_correction_bias", "exp_probs_b.bias"},
                                       mixture.experts(), 0, Module::Holder::kBuffer);
  mixture.router.keeps_fp32 = true;
}

bool is_sparse_in_qwen(const Settings& settings, int64_t layer) {
  const Json dense = settings.json().value("mlp_only_layers", Json());
  return std::ranges::count(dense, Json(layer)) == 0 && (layer + 1) % settings.size("decoder_sparse_step", 1) == 0;
}

void add_layer(std::shared_ptr<const Block> mixer, const MixtureSettings* mixture, const GatedMlpSettings& dense,
               Config& config) {
  config.begin_layer().blocks = {std::move(mixer)};
  if (mixture != nullptr) return add_mixture(*mixture, config);
  config.layers.back().blocks.push_back(std::make_shared<GatedMlp>(dense));
}

GatedMlpSettings outline_of_mlp(const Config& config) { return {.down = Module::linear({}, 1, config.hidden)}; }

void describe_in_gguf(const MixtureSettings& mixture, GgufModel& model) {
  const int64_t inner = mixture.down.inputs();
  model.keys["expert_count"] = mixture.experts();
  model.keys["expert_used_count"] = mixture.chosen;
  model.keys["expert_feed_forward_length"] = inner;
  if (mixture.shared) model.keys["expert_shared_feed_forward_length"] = mixture.shared->down.inputs();
  const int64_t step = mixture.clamp ? 2 : 1;  // gpt-oss has a gate and its up side by side.
  model.pieces["ffn_gate_up_exps"] = {{"ffn_gate_exps", gguf_range(0, inner, step)},
                                      {"ffn_up_exps", gguf_range(mixture.clamp ? 1 : inner, inner, step)}};
}

void require_renormalising_in_gguf(const Settings& settings, const MixtureSettings& mixture) {
  if (!mixture.rule.renormalises) settings.fail("norm_topk_prob", "is not true, which llama.cpp assumes");
}

void refuse_dense_layers_in_gguf(const Settings& settings, const Config& config) {
  for (int64_t layer = 0; layer < config.depth; ++layer) {
    if (is_sparse_in_qwen(settings, layer)) continue;
    settings.fail(settings.size("decoder_sparse_step", 1) > 1 ? "decoder_sparse_step" : "mlp_only_layers",
                  "leaves a layer without experts, which llama.cpp does not expect");
  }
}

void describe_router_in_gguf(const MixtureSettings& mixture, GgufModel& model) {
  const ops::RoutingRule& rule = mixture.rule;
  model.keys["expert_gating_func"] = int64_t{rule.score == ops::RoutingRule::Score::kSoftmax ? 1 : 2};
  model.keys["expert_weights_norm"] = rule.renormalises;
  model.keys["expert_weights_scale"] = rule.scale;
  if (mixture.shared) model.keys["expert_shared_count"] = mixture.shared->down.inputs() / mixture.down.inputs();
  if (rule.open_groups == rule.groups) return;
  model.keys["expert_group_count"] = rule.groups;
  model.keys["expert_group_used_count"] = rule.open_groups;
}

}  // namespace shardtune::model::experts
