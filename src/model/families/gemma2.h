#pragma once

#include "model/families/llama.h"

// What Gemma 3 keeps of Gemma 2.
namespace shardtune::model::gemma2 {

// With no score cap, window or RoPE yet.
llama::LayerSettings read_layer(const Settings& settings, Config& config);

// Every `sliding_window_pattern`th layer has none.
std::vector<int64_t> read_windows(const Settings& settings, int64_t depth);

// llama.cpp has no key for the scale of the scores. It goes by the size of a head, but in the 27B, which it knows by
// its depth, by a head's share of the hidden size.
GgufModel describe_gguf(const Settings& settings, const Config& config, std::string architecture, int64_t depth_of_27b);

void require_gelu_in_gguf(const Settings& settings);

}  // namespace shardtune::model::gemma2
