#pragma once

#include <gtest/gtest.h>

#include "generate/generator.h"
#include "step/tiny_model.h"

namespace shardtune::testing {

// Between them they have every kind of block that keeps something while it generates.
inline constexpr std::array kDecodingFamilies = {"mistral",     "olmo3", "gpt2",         "gpt_oss",   "deepseek_v3",
                                                 "gemma4_text", "lfm2",  "qwen3_5_text", "nemotron_h"};

inline TinySettings tiny_family(const std::string& family) {
  const Json changes = Json::parse(R"({
    "mistral": {"sliding_window": 5},
    "olmo3": {"sliding_window": 5},
    "gpt2": {"n_embd": 24, "n_head": 4, "n_layer": 2, "n_positions": 200},
    "gpt_oss": {"head_dim": 8, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {"num_key_value_heads": 4, "first_k_dense_replace": 1, "kv_lora_rank": 14, "q_lora_rank": 15,
                    "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 12, "moe_intermediate_size": 21,
                    "n_routed_experts": 6, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
    "gemma4_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 8, "global_head_dim": 16,
                    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
                    "sliding_window": 5, "hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 300,
                    "final_logit_softcapping": 3.0},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": false},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "linear_num_key_heads": 1,
                     "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 6},
    "nemotron_h": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "full_attention", "mlp"],
                   "head_dim": 8, "mamba_head_dim": 10, "mamba_num_heads": 4, "n_groups": 2, "ssm_state_size": 6},
    "phi3": {"original_max_position_embeddings": 12, "max_position_embeddings": 200,
             "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.1, 1.5], "long_factor": [1.5, 4.0, 9.0]}}
  })");
  TinySettings settings{.config = changes.value(family, Json::object())};
  settings.config["model_type"] = family;
  return settings;
}

// Three completions for each prompt, in a room for four, so that slots are used again and groups start in parts. One
// prompt is longer than a pass, and the next begins as it does.
struct TinyRound {
  static constexpr int64_t kGenerations = 3;
  static constexpr int64_t kMostTokens = 9;

  TinyRound() {
    for (const auto [seed, length] : {std::pair{1, 11}, {2, 1}, {3, 130}, {3, 20}, {4, 2}}) {
      lengths.push_back(length);
      for (int64_t i = 0; i < kGenerations; ++i)
        requests.push_back({random_ids(seed, length, 300), kMostTokens - i, ~requests.size()});
    }
    for (int32_t id = 0; id < 300; id += 10) stop_tokens.push_back(id);
  }

  std::vector<generate::Completion> run(TinyModel& tiny, comm::Group& group,
                                        const generate::Listeners& listeners = {}) const {
    generate::Generator generator(tiny.architecture.config, tiny.decoder, *tiny.kernels,
                                  generate::Room::for_groups(lengths, kGenerations, kMostTokens, 4));
    return generator.complete(requests, stop_tokens, sampling, group, listeners);
  }

  std::vector<int64_t> lengths;
  std::vector<generate::Request> requests;
  generate::Tokens stop_tokens;
  generate::Sampling sampling{.temperature = 1, .top_k = 100, .top_p = 0.95, .seed = 5};
};

inline void expect_same_samples(std::span<const generate::Completion> got, std::span<const generate::Completion> want) {
  ASSERT_EQ(got.size(), want.size());
  for (size_t i = 0; i < want.size(); ++i) {
    ASSERT_EQ(got[i].tokens, want[i].tokens) << "request " << i;
    ASSERT_EQ(got[i].stop_token, want[i].stop_token) << "request " << i;
    ASSERT_EQ(got[i].log_probs.size(), want[i].log_probs.size());
    for (size_t j = 0; j < want[i].log_probs.size(); ++j) EXPECT_NEAR(got[i].log_probs[j], want[i].log_probs[j], 1e-4);
    EXPECT_NEAR(got[i].entropy, want[i].entropy, 1e-4 * static_cast<double>(want[i].log_probs.size()));
  }
}

}  // namespace shardtune::testing
