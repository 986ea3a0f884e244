#pragma once

#include <span>
#include <vector>

#include "model/architecture.h"
#include "ops/memory.h"

namespace shardtune::model {

// The head with its softmax, computed in tiles of tokens by ids: the logits never exist as a whole.
//
// For a token with hidden state h, target y and loss -w log p_y, and with e_v = exp(logit_v - max) and Z = sum e_v,
//   dh   = (w / Z) (sum over v != y of e_v W_v  -  (sum over v != y of e_v) W_y)
//   dW_v = (w / Z) e_v h, for v != y;     dW_y = -(w / Z) (sum over v != y of e_v) h.
// Both sums in dh can be carried along while the max is still rising, as attention does, so one sweep over the blocks
// gives the loss and dh. Only dW needs a second. Keeping the target out of the sums avoids the cancellation in p - 1.
class TiledHead {
 public:
  // The e_v of the blocks within the first `kept_ids` are kept from the first sweep for the second, which computes
  // the rest again. A backward pass has at most `trained_tokens` of the `tokens`; 0 means that there is none.
  TiledHead(const Architecture& model, ops::Kernels& kernels, ops::Arena& arena, int64_t tokens, int64_t trained_tokens,
            ops::DType compute, int64_t kept_ids, bool int8 = false);

  // The first sweep: begin, add every block in order, finish. `hidden` must last until the second sweep's end.
  void begin(const ops::Matrix& hidden, std::span<const int32_t> targets, bool for_backward);
  void add_block(const VocabularyBlock& block, const ops::Matrix& weight);
  std::span<const float> finish();  // The targets' log-probabilities.

  // Takes each token's w, and returns dh in fp32.
  ops::Matrix backward(std::span<const float> token_weights);

  // The second sweep, in any order. `view.weight` is used only if the block `needs_weight_again`.
  bool needs_weight_again(const VocabularyBlock& block) const { return block.first_id + block.ids > kept_ids_; }
  void weight_gradient(const VocabularyBlock& block, const unit::ParameterView& view, ops::Write write);

 private:
  struct Tile;

  template <typename Body>
  void for_each_tile(const VocabularyBlock& block, const Body& body) const;
  ops::Matrix exponentials(const Tile& tile) const;
  void compute_exponentials(const Tile& tile, const ops::Matrix& weight, const ops::Matrix& state,
                            const ops::Matrix& running);
  template <typename Scale>
  ops::Matrix row_scales(int64_t first, int64_t count, const Scale& scale_of_token);
  float state_of(int64_t token, ops::SoftmaxState part) const;

  ops::Kernels& kernels_;
  bool int8_;
  const std::vector<VocabularyBlock>& blocks_;
  int64_t kept_ids_ = 0;  // The blocks below this id keep their e_v.
  bool for_backward_ = false;

  ops::Matrix hidden_;
  ops::Matrix targets_;
  ops::Matrix state_;
  ops::Matrix spare_state_;
  ops::Matrix logits_;
  ops::Matrix exponentials_;
  std::vector<ops::Matrix> kept_;  // For each column of tiles.
  ops::Matrix kept_max_;           // [tokens, columns of tiles]: the max that each tile's e_v are relative to.
  ops::Matrix running_;            // The sum of e_v W_v, and in the end dh.
  ops::Matrix target_rows_;        // W_y, and later dW_y.
  ops::Matrix scaled_hidden_;
  ops::Matrix scales_;

  std::vector<float> host_state_;
  std::vector<float> host_kept_max_;
  std::vector<float> host_scales_;
  std::vector<float> log_probs_;
  std::vector<float> weight_over_sum_;  // w / Z.
};

}  // namespace shardtune::model
