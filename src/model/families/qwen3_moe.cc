// Qwen 3 and Qwen3-VL with experts.
#include "model/families/experts.h"
#include "model/families/qwen3.h"
#include "model/families/rope_settings.h"

namespace shardtune::model::qwen3_moe {
namespace {

MixtureSettings read_experts(const Settings& settings, const GatedMlpSettings& dense, const Config& config) {
  MixtureSettings mixture = experts::read_mixture(settings, dense, {});
  mixture.up.may_be_turned = mixture.down.may_be_turned = config.is_wrapped();
  mixture.rule.renormalises = config.is_wrapped() || settings.flag("norm_topk_prob", false);
  return mixture;
}

void build(const Settings& settings, Config& config) {
  llama::LayerSettings layer = qwen3::read_layer(settings, config);
  const MixtureSettings mixture = read_experts(settings, layer.mlp, config);
  if (!config.is_wrapped() && settings.flag("use_sliding_window", false))
    layer.attention.window = llama::read_window(settings);
  const auto attention = std::make_shared<Attention>(layer.attention);
  for (int64_t i = 0; i < layer.depth; ++i)
    experts::add_layer(attention, experts::is_sparse_in_qwen(settings, i) ? &mixture : nullptr, layer.mlp, config);
}

GgufModel describe(const Settings& settings, const Config& config) {
  llama::refuse_windows_in_gguf(settings);
  experts::refuse_dense_layers_in_gguf(settings, config);
  const MixtureSettings mixture = read_experts(settings, experts::outline_of_mlp(config), config);
  experts::require_renormalising_in_gguf(settings, mixture);
  GgufModel model = llama::describe_gguf(settings, config, "qwen3moe");
  describe_rope_in_gguf(settings, config, {.yarn = true}, model);
  experts::describe_in_gguf(mixture, model);
  return model;
}

const bool kAdded = add_family({
    .model_type = "qwen3_moe",
    .language_model_class = "Qwen3MoeForCausalLM",
    .classifier_class = "Qwen3MoeForSequenceClassification",
    .defaults =
        R"({"num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096, "num_experts": 128,
                    "num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 6144})",
    .build = build,
    .describe_gguf = describe,
});

const bool kAddedText = add_family({
    .model_type = "qwen3_vl_moe_text",
    .defaults =
        R"({"num_key_value_heads": 16, "max_position_embeddings": 128000, "rope_theta": 500000, "num_experts": 60,
                    "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "intermediate_size": 5632})",
    .build = build,
    .describe_gguf = describe,
});

const bool kAddedWrapper = add_family(wrapper_family({
    .model_type = "qwen3_vl_moe",
    .language_model_class = "Qwen3VLMoeForConditionalGeneration",
    .text_types = {"qwen3_vl_moe_text"},
}));

}  // namespace
}  // namespace shardtune::model::qwen3_moe
