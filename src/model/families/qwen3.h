#pragma once

#include "model/families/llama.h"

namespace shardtune::model::qwen3 {

// Llama's layer with a norm on each head's query and key, and RoPE. Only Qwen3-Next's rotates a part of a head.
llama::LayerSettings read_layer(const Settings& settings, Config& config,
                                NormModule::Kind norms = NormModule::Kind::kRms);

}  // namespace shardtune::model::qwen3
