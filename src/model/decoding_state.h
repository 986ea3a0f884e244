#pragma once

#include <map>
#include <span>
#include <vector>

#include "model/config.h"
#include "ops/memory.h"

namespace shardtune::model {

// What the blocks keep between the passes that generate texts: attention's keys and values, a convolution's last
// inputs, a recurrent state.
class DecodingState {
 public:
  // `rows` has room for all the tokens of all the `texts`.
  DecodingState(const Config& config, ops::Arena& arena, int64_t texts, int64_t rows, ops::DType compute);

  static int64_t bytes(const Config& config, int64_t texts, int64_t rows, ops::DType compute);

  // Whether a text can go on from any of its earlier tokens, and not only from its last.
  bool can_rewind() const { return can_rewind_; }

  // By BufferId.
  std::span<const ops::Matrix> of(int64_t layer, size_t block) const { return buffers_[layer][block]; }
  const ops::Matrix& of(const SideValue& side) const { return sides_.at(&side); }

 private:
  std::vector<std::vector<std::vector<ops::Matrix>>> buffers_;
  std::map<const SideValue*, ops::Matrix> sides_;
  bool can_rewind_ = true;
};

}  // namespace shardtune::model
