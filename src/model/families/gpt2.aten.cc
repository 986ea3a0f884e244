// GPT-2: LayerNorm, learned positions, an MLP without a gate, and linear weights that are stored transposed.
#include <cmath>

#include "model/blocks/attention.h"
#include "model/blocks/learned_positions.h"
#include "model/blocks/mlp.h"
#include "model/family.h"
#include "model/gguf_model.h"

namespace shardtune::model::gpt2 {
namespace {

Module conv1d(Name name, int64_t inputs, int64_t outputs, float start_spread = 1) {
  return {.name = std::move(name),
          .shape = {inputs, outputs},
          .has_bias = true,
          .kind = Module::Kind::kTransposedLinear,
          .start_spread = start_spread};
}

Mlp::Activation read_activation(const Settings& settings) {
  const std::string name = settings.text("activation_function", "gelu_new");
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return Mlp::Activation::kTanhGelu;
  if (name == "gelu") return Mlp::Activation::kGelu;
  if (name == "relu") return Mlp::Activation::kRelu;
  settings.fail("activation_function",
                fmt::format("is \"{}\"; use a model whose activation is gelu_new, gelu or relu", name));
}

struct Sizes {
  explicit Sizes(const Settings& settings) {
    // transformers also takes each by its name in other families, which wins.
    const auto key = [&](const char* common, const char* own) { return settings.has(common) ? common : own; };
    const char* const heads_key = key("num_attention_heads", "n_head");
    hidden = settings.size(key("hidden_size", "n_embd"));
    inner = settings.size("n_inner", 4 * hidden);
    heads = settings.size(heads_key);
    depth = read_depth(settings, key("num_hidden_layers", "n_layer"));
    positions = settings.size(key("max_position_embeddings", "n_positions"));
    if (hidden % heads != 0)
      settings.fail(heads_key, fmt::format("is {} but must divide the width, {}", heads, hidden));
  }

  int64_t hidden;
  int64_t inner;
  int64_t heads;
  int64_t depth;
  int64_t positions;
};

void build(const Settings& settings, Config& config) {
  const Sizes sizes(settings);
  const int64_t hidden = config.hidden = sizes.hidden;
  if (settings.flag("add_cross_attention", false))
    settings.fail("add_cross_attention", "makes this the decoder of another model; use one that stands alone");
  const auto eps = static_cast<float>(settings.number("layer_norm_epsilon", 1e-5));
  const auto norm = [&](Name name) { return NormModule{std::move(name), hidden, eps, NormModule::Kind::kLayerNorm}; };

  config.max_positions = sizes.positions;
  config.final_norm = norm({"transformer.ln_f", "output_norm"});
  config.ignored_tensors = {".attn.bias", ".attn.masked_bias"};  // The causal mask, which old checkpoints store.
  for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
    if (settings.number(key, 0) > 0) config.unapplied_keys.emplace_back(key);
  }
  const auto positions = std::make_shared<LearnedPositions>(Name{"wpe", "position_embd"}, config.max_positions, hidden);
  config.layers.push_back({{"transformer"}, {positions}});

  // What adds to the residual stream starts smaller, by the root of the number of additions.
  const float spread = 1 / std::sqrt(2 * static_cast<float>(sizes.depth));
  AttentionSettings attention{.residual = {.before = norm({"ln_1", "attn_norm"})},
                              .heads = sizes.heads,
                              .key_heads = sizes.heads,
                              .head_dim = hidden / sizes.heads,
                              .query_key_value = {conv1d({"attn.c_attn", "attn_qkv"}, hidden, 3 * hidden)},
                              .out = conv1d({"attn.c_proj", "attn_output"}, hidden, hidden, spread)};
  const auto mlp = std::make_shared<Mlp>(
      Residual{.before = norm({"ln_2", "ffn_norm"})}, conv1d({"mlp.c_fc", "ffn_up"}, hidden, sizes.inner),
      conv1d({"mlp.c_proj", "ffn_down"}, sizes.inner, hidden, spread), read_activation(settings));
  const float scale =
      settings.flag("scale_attn_weights", true) ? 1 / std::sqrt(static_cast<float>(attention.head_dim)) : 1;
  const bool scales_by_depth = settings.flag("scale_attn_by_inverse_layer_idx", false);
  config.depth = sizes.depth;
  for (int64_t index = 0; index < sizes.depth; ++index) {
    attention.scale = scales_by_depth ? scale / static_cast<float>(index + 1) : scale;
    config.layers.push_back({{fmt::format("transformer.h.{}", index), fmt::format("blk.{}", index)},
                             {std::make_shared<Attention>(attention), mlp}});
  }
}

GgufModel describe(const Settings& settings, const Config& config) {
  if (read_activation(settings) != Mlp::Activation::kTanhGelu)
    settings.fail("activation_function", "is not gelu_new, as llama.cpp needs it");
  if (!settings.flag("scale_attn_weights", true))
    settings.fail("scale_attn_weights", "is false, which llama.cpp ignores");
  if (settings.flag("scale_attn_by_inverse_layer_idx", false))
    settings.fail("scale_attn_by_inverse_layer_idx", "is set, which llama.cpp ignores");
  const Sizes sizes(settings);
  return {.architecture = "gpt2",
          .keys = {{"block_count", sizes.depth},
                   {"context_length", config.max_positions},
                   {"embedding_length", config.hidden},
                   {"feed_forward_length", sizes.inner},
                   {"attention.head_count", sizes.heads},
                   {"attention.layer_norm_epsilon", config.final_norm.eps}},
          .biases = {"attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down", "output_norm"}};
}

const bool kAdded = add_family({
    .model_type = "gpt2",
    .language_model_class = "GPT2LMHeadModel",
    .classifier_class = "GPT2ForSequenceClassification",
    .defaults = R"({"n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024, "vocab_size": 50257,
                    "tie_word_embeddings": true, "attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1})",
    .embedding = "transformer.wte",
    .build = build,
    .describe_gguf = describe,
});

}  // namespace
}  // namespace shardtune::model::gpt2
