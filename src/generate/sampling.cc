#include "generate/sampling.h"

#include <algorithm>
#include <limits>

#include "base/random.h"

namespace shardtune::generate {
namespace {

float as_normal_float(double factor) {
  using Limits = std::numeric_limits<float>;
  return static_cast<float>(std::clamp<double>(factor, Limits::min(), Limits::max()));
}

}  // namespace

ops::RowSampling Sampling::at(std::span<const int32_t> text, uint64_t lane, int64_t position) const {
  return {.repetition_penalty = as_normal_float(repetition_penalty),
          .seen = text,
          .inverse_temperature = temperature == 0 ? 1 : as_normal_float(1 / temperature),
          .is_greedy = temperature == 0,
          .top_k = top_k,
          .top_p = static_cast<float>(top_p),
          .key = RandomStream(seed).at("sampling").at(lane).bits(position)};
}

}  // namespace shardtune::generate
