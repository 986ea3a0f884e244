#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "model/heads/tiled_head.h"
#include "ops/divergence.h"

namespace shardtune::model {

// The model that a student learns from. Its units lie in the student's store, from `first_unit` on.
struct TeacherHead {
  const Architecture& model;
  int first_unit = 0;
  ops::Divergence loss;
};

// Smaller than a lone head's, as it holds several times as much for each logit.
inline HeadTile divergence_tile(const HeadTile& usual) {
  constexpr int64_t kMostIds = 4096;
  return {std::max<int64_t>(usual.tokens / 2, 1), std::min(usual.ids, kMostIds)};
}

// A student's head beside its teacher's, in tiles of tokens by ids: neither's logits ever exist as a whole. Both
// softmaxes are over the ids that both heads have, since the rest are padding.
//
// With s and t the logits over the temperature, S and T their softmaxes, and M = beta T + (1 - beta) S, the divergence
// and its gradient are
//   beta = 0:  mean over T of (t - s), + lse(s) - lse(t);     dD/ds_v = S_v - T_v
//   beta = 1:  mean over S of g, - lse(s) + lse(t);           dD/ds_v = S_v (g_v - mean g),  where g = s - t
//   between:   (1 - beta) mean over S of g, + beta KL(T | M); dD/ds_v = (1 - beta) S_v (g_v - mean g),  g = log(S / M).
// So dh is two sums of the head's rows, each times a scale that is known only at the end, and the cross-entropy needs
// a third only at another temperature. They are carried along while the maxima rise, and the second while the mean
// moves, as in Welford's covariance, which leaves nothing to cancel. One sweep thus gives the loss and dh. A mixture
// takes one before it for the two lse, and a trained head one after it for dW.
class DivergenceHead {
 public:
  DivergenceHead(const Architecture& student, const TeacherHead& teacher, ops::Kernels& kernels, ops::Arena& arena,
                 unit::UnitStore& store, const HeadOptions& options);

  // Those that `forward` makes, and those that `take_teacher_rows` does.
  void add_forward_visits(std::vector<unit::Visit>& visits) const;
  void add_teacher_visits(const VocabularyBlock& block, std::vector<unit::Visit>& visits) const;

  // Minus each token's loss, on the device. Both heads' inputs, [tokens, own width], must last until the pass's end.
  ops::Matrix forward(const ops::Matrix& hidden, const ops::Matrix& teacher_hidden, std::span<const int32_t> labels,
                      bool for_backward);

  // Takes each token's weight, and returns dh in fp32.
  ops::Matrix backward(std::span<const float> token_weights);

  // For each trained block, in this order. The store lends one unit at a time, so the teacher's rows are copied.
  void take_teacher_rows(const VocabularyBlock& block);
  void weight_gradient(const VocabularyBlock& block, const unit::ParameterView& view, ops::Write write);

 private:
  struct Tile;

  int64_t shared_ids(const VocabularyBlock& block) const;
  template <typename Body>
  void for_each_teacher_block(const VocabularyBlock& block, const Body& body) const;
  template <typename Body>
  void for_each_tile(const VocabularyBlock& block, const ops::Matrix& weight, const Body& body);
  void sweep(bool normalises, bool measures, bool for_backward);

  const Architecture& student_;
  TeacherHead teacher_;
  ops::Kernels& kernels_;
  unit::UnitStore& store_;
  HeadOptions options_;
  int64_t vocabulary_;  // The ids that both have.

  ops::Matrix hidden_;
  ops::Matrix teacher_hidden_;
  ops::Matrix labels_;
  ops::Matrix state_;
  ops::Matrix values_;
  ops::Matrix teacher_rows_;  // For the ids of one of the student's blocks.
  ops::Matrix logits_;        // Of a tile, like the next two.
  ops::Matrix teacher_logits_;
  ops::Matrix terms_;
  ops::Matrix running_;  // [tokens, terms * hidden]: for each term, the sum of its values times the head's rows.
  ops::Matrix scales_;
  ops::Matrix grad_;  // The label's row of the head, and in the end dh.
  ops::Matrix token_weights_;
  ops::Matrix weighted_hidden_;
  std::vector<int32_t> host_labels_;
  std::vector<float> empty_state_;
};

}  // namespace shardtune::model
