#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardtune::infer {

// The texts that are written at once, unless --batch says otherwise.
constexpr int64_t kUsualBatch = 16;

// The flags of `generate` and `chat`.
struct Decoding {
  bool operator==(const Decoding&) const = default;

  int64_t max_tokens = 256;
  std::optional<double> temperature;  // If empty, 1 with a top-k or top-p, and otherwise 0.
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  double repetition_penalty = 1;
  std::optional<uint64_t> seed;  // If empty, the recipe's.
  std::vector<std::string> stop;
  std::optional<std::string> system;
};

}  // namespace shardtune::infer
