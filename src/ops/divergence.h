#pragma once

#include <cstdint>

#include "ops/matrix.h"

// The loss of distillation, taken over tiles of two models' logits. model/heads/divergence_head.h derives it.
namespace shardtune::ops {

// A token's loss is (1 - teacher_weight) cross-entropy + teacher_weight divergence. With S and T the student's and the
// teacher's softmax at the temperature, and M = beta T + (1 - beta) S, the divergence is
// beta KL(T | M) + (1 - beta) KL(S | M); but KL(T | S) where beta is 0, and KL(S | T) where it is 1.
struct Divergence {
  bool is_forward_kl() const { return beta == 0; }
  bool has_mixture() const { return beta > 0 && beta < 1; }
  float label_weight() const { return 1 - teacher_weight; }

  // The cross-entropy's softmax is at a temperature of 1.
  bool has_plain_softmax() const { return teacher_weight < 1 && temperature != 1; }
  int64_t terms() const { return has_plain_softmax() ? 3 : 2; }

  float beta = 0;
  float temperature = 1;
  float teacher_weight = 1;
};

// The columns of the running state, which has one fp32 row for each token. The first two start at -infinity, and the
// others at 0. An id's `gap` is log(T / S) for the forward KL and log(S / T) for the reverse, each but for a constant,
// and log(S / M) under a mixture.
enum DivergenceState : uint8_t {
  kStudentMax,  // Of the logits so far.
  kTeacherMax,
  kStudentSum,  // Of exp((logit - max) / temperature).
  kTeacherSum,
  kPlainSum,    // Of exp(logit - max), if there is a plain softmax.
  kLabelLogit,  // The student's.
  kMeanGap,     // Weighted by T for the forward KL, and otherwise by S.
  kGapWeight,   // The sum of those weights, relative to their max.
  kTeacherKl,   // KL(T | M).
  kDivergenceStateSize,
};

// But for the label's part, the gradient of a token's loss by the student's logits is a sum of these, each times a
// scale of the token's that is known only after the last tile.
enum DivergenceTerm : uint8_t {
  kStudentTerm,  // e = exp((logit - max) / temperature).
  kGapTerm,      // The teacher's e for the forward KL, and otherwise the student's e (gap - mean gap).
  kPlainTerm,    // exp(logit - max), if there is a plain softmax.
};

// Some tokens by the ids from `first_id` on.
struct DivergenceTile {
  Divergence loss;
  Matrix student;  // [tokens, ids] in fp32, after any cap.
  Matrix teacher;
  float cap = 0;  // The student's. Unless it is 0, terms and gradients are multiplied by its slope.
  int64_t first_id = 0;
  Matrix labels;  // [tokens, 1]
  Matrix state;
};

// What one sweep over the tiles does. A mixture can be measured only once both softmaxes are normalised.
struct DivergenceSweep {
  bool normalises = true;
  bool measures = true;
  // Both or neither, and only where it measures.
  Matrix terms;    // [tokens, terms * ids]: receives the tile's, relative to the new state.
  Matrix running;  // [tokens, terms * width] in fp32: sums weighted by earlier tiles' terms, brought to the new state.
};

// What follows from a finished state.
struct DivergenceResult {
  Divergence loss;
  float cap = 0;
  Matrix state;
  Matrix values;  // [tokens, 1]: receives minus the loss.
  Matrix scales;  // [tokens, terms + 1]: if wanted, receives each term's scale, and then the label's own gradient.
};

}  // namespace shardtune::ops
