#pragma once

#include <cstdint>
#include <span>

#include "ops/noise.h"

// What `Kernels::sample_tokens` takes and gives.
namespace shardtune::ops {

// How a row of logits becomes a token. Applied in this order, as by transformers. Tokens that tie with the last one
// that top-k or top-p keeps stay too.
struct RowSampling {
  float repetition_penalty = 1;
  std::span<const int32_t> seen;  // On the host: the ids that are penalised, which may repeat.
  float inverse_temperature = 1;  // Finite, and above 0.
  bool is_greedy = true;          // Takes the first of the likeliest tokens, and heeds none of the rest.
  int64_t top_k = 0;              // 0 keeps all.
  float top_p = 1;
  uint64_t key = 0;  // Of the draw.
};

// The columns of the result. The last two are of the softmax before top-k and top-p.
enum Sampled : uint8_t {
  kSampledId,  // -1 if a logit is not finite.
  kSampledLogProb,
  kSampledEntropy,
  kSampledSize,
};

// The draw is a race (the Gumbel-max trick): each id gets an exponential time E, and the largest probability / E wins.
// Rounding in the logits changes the winner only where the first two all but tie, whereas it would move every boundary
// of a cumulative sum. Changing this changes every run that samples.
namespace race {

constexpr float kLargestUniform = 1 - 0x1p-24F;

// E = -log(1 - uniform). The short times win, and a float is finest near 0.
constexpr float uniform(uint64_t key, uint32_t id) {
  const uint32_t once = noise::mix(static_cast<uint32_t>(key) ^ (id * noise::kColumnStride));
  const uint32_t bits = noise::mix(once ^ static_cast<uint32_t>(key >> 32)) >> 1;
  const float value = (static_cast<float>(bits) + 0.5F) * 0x1p-31F;
  return value < kLargestUniform ? value : kLargestUniform;
}

}  // namespace race

// The portable form, which GPUs run, takes so many logits at a time, or else one row, and so many bytes for each.
constexpr int64_t kSampledAtOnce = int64_t{1} << 22;
constexpr int64_t kSamplingBytesPerLogit = 48;

}  // namespace shardtune::ops
