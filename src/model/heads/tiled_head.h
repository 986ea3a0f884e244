#pragma once

#include <span>
#include <vector>

#include "model/architecture.h"
#include "ops/memory.h"

namespace shardtune::model {

// 4 MiB of logits stay in a CPU's last-level cache, and the matmuls are still large enough to run at full speed.
struct HeadTile {
  int64_t tokens = 1024;
  int64_t ids = 1024;
};

struct HeadOptions {
  int64_t tokens = 0;
  int64_t trained_tokens = 0;  // The most of the `tokens` in a backward pass, or 0 if there is none.
  ops::DType compute = ops::DType::kF32;
  // The e_v of the blocks within this many ids are kept from the first sweep for the second, which computes the rest
  // again.
  int64_t kept_ids = 0;
  bool int8 = false;     // For the matmuls with the weight.
  bool trained = false;  // Whether there is a second sweep.
  float logit_cap = 0;   // Unless 0, a logit x becomes cap tanh(x / cap).
  HeadTile tile;
};

// The head with its softmax, computed in tiles of tokens by ids: the logits never exist as a whole.
//
// For a token with hidden state h, target y and loss -w log p_y, and with e_v = exp(logit_v - max) and Z = sum e_v,
//   dh   = (w / Z) (sum over v != y of e_v W_v  -  (sum over v != y of e_v) W_y)
//   dW_v = (w / Z) e_v h, for v != y;     dW_y = -(w / Z) (sum over v != y of e_v) h.
// Both sums in dh can be carried along while the max is still rising, as attention does, so one sweep over the blocks
// gives the loss and dh. Only dW needs a second. Keeping the target out of the sums avoids the cancellation in p - 1.
class TiledHead {
 public:
  TiledHead(const Architecture& model, ops::Kernels& kernels, ops::Arena& arena, const HeadOptions& options);

  // The first sweep: begin, add every block in order, finish. `hidden` must last until the second sweep's end.
  void begin(const ops::Matrix& hidden, std::span<const int32_t> targets, bool for_backward);
  void add_block(const VocabularyBlock& block, const ops::Matrix& weight);
  ops::Matrix finish();  // The targets' log-probabilities, on the device.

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

  ops::Kernels& kernels_;
  HeadOptions options_;
  int64_t block_rows_ = 1;  // Of the tallest block.
  int64_t kept_ids_ = 0;    // The blocks below this id keep their e_v.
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
  ops::Matrix log_probs_;
  ops::Matrix token_weights_;
  ops::Matrix scales_;
  ops::Matrix target_scales_;
  std::vector<float> empty_state_;  // What a softmax starts from.
};

}  // namespace shardtune::model
