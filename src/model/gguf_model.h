#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <variant>
#include <vector>

// A model in llama.cpp's terms. Only the families and the exporter include this.
namespace shardtune::model {

// A tensor that llama.cpp has of a module: all of it or a part, perhaps in another order. A bias follows its outputs.
struct GgufPiece {
  std::string name;              // Empty for the module's own.
  std::vector<int64_t> outputs;  // Those that it takes, in their new order. Empty for all, as they are.
  std::vector<int64_t> inputs;   // Likewise.
  // Unless 0, the weight is cut into a matrix for each of so many heads, and `outputs` are within each.
  int64_t heads = 0;
  bool transposed = false;  // Whether llama.cpp has its matrices as [inputs, outputs].

  // These two are only for vectors.
  float (*change)(float) = nullptr;  // Of each value.
  std::vector<int64_t> shape;        // If llama.cpp has it as a matrix.
};

// The names of the tensors are with the modules. A lone vector's is whole, and the others' lack `.weight` and `.bias`.
struct GgufModel {
  using Value = std::variant<int64_t, double, bool, std::string, std::vector<int32_t>, std::vector<bool>>;
  enum class Head : uint8_t { kTiedIfAbsent, kAlwaysTied, kNeverTied };

  std::string architecture;
  std::map<std::string, Value> keys;                    // Each is written after the architecture and a dot.
  std::map<std::string, std::vector<float>> constants;  // Tensors that come from the config, by their whole names.

  // These two go by a module's name in its layer, as in "attn_q".
  std::map<std::string, std::vector<GgufPiece>> pieces;  // For those that are not written as they are.
  std::set<std::string> biases;                          // Those whose bias llama.cpp adds. Any other is refused.

  // transformers rotates element j of a head with j + size / 2, and some of llama.cpp's architectures with its
  // neighbour.
  bool interleaves_heads = false;
  Head head = Head::kTiedIfAbsent;
  bool counts_as_70b = false;  // llama.cpp guesses a size from the depth, and quantises this one otherwise.
};

inline std::vector<int64_t> gguf_range(int64_t first, int64_t count, int64_t step = 1) {
  std::vector<int64_t> indices(count);
  for (int64_t i = 0; i < count; ++i) indices[i] = first + i * step;
  return indices;
}

// llama.cpp's recurrent layers have A in place of A_log.
inline float gguf_decay(float log_decay) { return -std::exp(log_decay); }

}  // namespace shardtune::model
