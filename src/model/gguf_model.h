#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace shardtune::model {

// A model in llama.cpp's terms. The names of its tensors are with its modules.
struct GgufModel {
  using Value = std::variant<int64_t, double, std::string>;

  std::string architecture;
  std::vector<std::pair<std::string, Value>> keys;  // Each is written after the architecture and a dot.
  // transformers rotates element j of a head with j + size / 2, and some of llama.cpp's architectures with its
  // neighbour.
  bool interleaves_heads = false;
  std::vector<float> frequency_divisors;  // For a RoPE scaling that llama.cpp has no keys for.
};

}  // namespace shardtune::model
