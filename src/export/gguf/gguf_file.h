#pragma once

#include <array>
#include <string_view>

#include "export/model_plan.h"

namespace shardtune::exporting::gguf {

inline constexpr std::array<std::string_view, 8> kTypeNames = {"f32",  "f16",    "bf16",   "q8_0",
                                                               "q6_k", "q5_k_m", "q4_k_m", "q4_0"};

// Throws InputError if there is something at `path`. Worth calling before a long download.
void check_is_free(const fs::path& path);

// Writes the model as one GGUF file, which appears whole or not at all, and a Modelfile beside it. `type` is one of
// kTypeNames. The weights are rounded or quantised straight from the fp32 sums.
void write_file(const ModelPlan& model, const fs::path& path, std::string_view type, int threads);

}  // namespace shardtune::exporting::gguf
