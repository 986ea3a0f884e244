// Draws a token from the whole softmax of each row, by the race of ops/sampling.h.
#include "ops/gpu/kernels/calls.h"
#include "ops/gpu/kernels/teams.cuh"

namespace shardtune::ops::gpu::kernels {

SHARDTUNE_KERNEL(SampleTokens) {
  constexpr float kLargest = 0x1.fffffeP127F;
  const Team team(call.lanes);
  const int64_t row = team.index;
  const bool has_row = row < call.logits.rows;
  const auto setting = [&](int column) { return has_row ? read<uint32_t>(call.settings, row, column) : 0U; };
  const auto each_logit = [&](const auto& body) {
    team.walk(row, 0, has_row ? call.logits.cols : 0, [&](const Spot& at) {
      const Pack logits = load(at, call.logits);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (i < at.count) body(static_cast<uint32_t>(at.col + i), logits[i]);
      }
    });
  };

  // A logit that is not finite makes this infinite.
  float max = -INFINITY;
  each_logit([&](uint32_t /*id*/, float logit) { max = fmaxf(max, fabsf(logit) <= kLargest ? logit : INFINITY); });
  max = team.max(max);

  const float inverse_temperature = __uint_as_float(setting(SampleTokens::kInverseTemperature));
  const bool is_greedy = setting(SampleTokens::kIsGreedy) != 0;
  const uint64_t key = uint64_t{setting(SampleTokens::kKeyHigh)} << 32 | setting(SampleTokens::kKeyLow);
  const auto cost_of = [&](float logit) { return fminf(fminf(max - logit, kLargest) * inverse_temperature, kLargest); };
  float sum = 0;
  float costs = 0;
  float best = -INFINITY;
  float leader = 0;  // An id, which a float holds exactly.
  each_logit([&](uint32_t id, float logit) {
    const float weight = expf(-cost_of(logit));
    sum += weight;
    costs += weight * cost_of(logit);
    const float speed = is_greedy ? logit : weight / -log1pf(-race::uniform(key, id));
    if (speed <= best) return;
    best = speed;
    leader = static_cast<float>(id);
  });
  sum = team.sum(sum);
  costs = team.sum(costs);
  const bool has_winner = best == team.max(best);
  const float winner = -team.max(has_winner ? -leader : -INFINITY);
  if (!has_row || team.lane != 0) return;

  const bool is_finite = max <= kLargest;
  const float logit = is_finite ? read<float>(call.logits, row, static_cast<int64_t>(winner)) : 0;
  write(call.out, row, kSampledId, is_finite ? winner : -1.0F);
  write(call.out, row, kSampledLogProb, -cost_of(logit) - logf(sum));
  write(call.out, row, kSampledEntropy, costs / sum + logf(sum));
}

}  // namespace shardtune::ops::gpu::kernels
