#pragma once

#include <span>

#include "ops/operands.h"

// The calls of the kernels for a mixture of experts.
namespace shardtune::ops {

// How a token's logits choose its experts, and weigh them.
struct RoutingRule {
  enum class Score : uint8_t { kSoftmax, kSigmoid };

  Score score = Score::kSoftmax;
  float logit_scale = 1;
  // The experts are cut into `groups`, and chosen from the `open_groups` whose best `group_leaders` score the most.
  int64_t groups = 1;
  int64_t open_groups = 1;
  int64_t group_leaders = 1;
  bool renormalises = true;  // The chosen scores are divided by their sum plus `eps`,
  float eps = 0;
  float scale = 1;  // and then multiplied by this.
};

// All are fp32 but `chosen`, and the last three may be absent.
struct Routing {
  RoutingRule rule;
  Matrix logits;         // [tokens, experts]
  Matrix chosen;         // [tokens, k] in int32. Forward writes it for backward.
  Matrix weights;        // [tokens, k], which forward writes.
  Matrix choice_bias;    // [1, experts], added to the scores for the choice alone.
  Matrix expert_scales;  // [1, experts], which multiply the weights.
  Matrix shares;         // [1, experts]. Forward adds to it each token's scores over their sum.
};

struct RoutingGradients {
  Matrix weights;
  Matrix shares;         // May be absent.
  Matrix logits;         // Overwritten.
  Matrix expert_scales;  // Added to, if it is wanted.
};

// Group g has the rows from starts[g] up to starts[g + 1], and may have none.
struct RowGroups {
  int64_t count() const { return std::ssize(starts) - 1; }
  Matrix rows_of(const Matrix& all, int64_t group) const {
    return all.row_range(starts[group], starts[group + 1] - starts[group]);
  }
  // Of a stack that has a matrix for each group, one below the other.
  Matrix matrix_of(const Matrix& stack, int64_t group) const {
    return stack.row_range(group * (stack.rows / count()), stack.rows / count());
  }
  Operand factor_of(const Operand& stack, int64_t group) const {
    return {matrix_of(stack.matrix, group), stack.transposed};
  }

  std::span<const int64_t> starts;  // On the host.
};

// For each group, out = scale * in weight + thin_scale * thin thin_weight, with types as in `matmul`.
struct GroupedMatmul {
  RowGroups groups;
  Matrix in;
  Operand weights;  // A stack, of which each matrix may be transposed.
  Matrix out;
  Write write = Write::kOverwrite;
  float scale = 1;
  bool int8 = false;  // As in WeightMatmul, and then `scale` is 1.
  Matrix thin;        // May be absent.
  Operand thin_weights;
  float thin_scale = 1;
};

// gpt-oss's activation, on pairs (gate, up) that are neighbours in a row:
//   (clamp(up, -limit, limit) + 1) g sigmoid(alpha g),  where g = min(gate, limit).
struct ClampedGate {
  float alpha = 0;
  float limit = 0;
};

}  // namespace shardtune::ops
