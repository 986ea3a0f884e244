#pragma once

#include <limits>
#include <span>

#include "ops/operands.h"

// The calls of the kernels that carry a state of fixed size along a sequence. Each segment that begins a text starts
// from zeros, and a branch from where it leaves its parent. Backward takes no other segments, and no `states`.
namespace shardtune::ops {

// Causal and depthwise:  out[t, c] = bias[c] + the sum over j of weight[c, j] in[t - (taps - 1) + j, c].
struct Convolution {
  Matrix in;          // [tokens, channels]
  Matrix weight;      // [channels, taps] in fp32.
  Matrix bias;        // [1, channels] in fp32, or absent.
  Matrix out;         // In the type of `in`. Backward does not read it.
  bool silu = false;  // Whether SiLU follows.
  std::span<const Segment> segments;
  Matrix states;  // When generating, each text's last inputs: [texts, (taps - 1) * channels] in fp32.
};

struct ConvolutionGradients {
  Matrix out;     // Left as rubbish.
  Matrix in;      // Overwritten.
  Matrix weight;  // These two are added to, if they are wanted.
  Matrix bias;
};

// Each value head has a state S [key_dim, value_dim], and uses the queries and keys of the key head that it shares.
// With r = clamp(softplus(rate + rate_bias)), each token does
//   S <- exp(-exp(log_decay) r) S,   S <- S + k u^T,   out = S^T q + skip v,   where
//   Gated DeltaNet:  u = sigmoid(strength) (v - S^T k), with k scaled to the length 1 and q to 1 / sqrt(key_dim);
//   Mamba2:          u = r v, and q, k and v are its C, B and x.
struct Recurrence {
  static constexpr float kLengthEps = 1e-6F;  // Added to the square of a length.

  bool is_delta_rule() const { return static_cast<bool>(strength); }
  int64_t value_heads() const { return rate.cols; }
  int64_t key_heads() const { return key.cols / key_dim; }
  int64_t value_dim() const { return value.cols / value_heads(); }

  Matrix query;      // [tokens, key heads * key_dim]
  Matrix key;        // Likewise.
  Matrix value;      // [tokens, value heads * value_dim]
  Matrix rate;       // [tokens, value heads]
  Matrix strength;   // Likewise, and absent from Mamba2.
  Matrix log_decay;  // These three are [1, value heads] in fp32.
  Matrix rate_bias;
  Matrix skip;  // May be absent.
  Matrix out;   // As `value`, in any type. Backward does not read it.
  int64_t key_dim = 0;
  float lowest_rate = 0;
  float highest_rate = std::numeric_limits<float>::infinity();
  std::span<const Segment> segments;
  Matrix states;  // When generating: [texts, value heads * key_dim * value_dim] in fp32.
};

// Those with a row for each token are overwritten. The others are added to, if they are wanted.
struct RecurrenceGradients {
  Matrix out;
  Matrix query;
  Matrix key;
  Matrix value;
  Matrix rate;
  Matrix strength;
  Matrix log_decay;
  Matrix rate_bias;
  Matrix skip;
};

}  // namespace shardtune::ops
