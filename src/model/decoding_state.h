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
  // Where a text is: its row in what has one for each text, and its first in what has one for each token.
  struct Place {
    int64_t slot = 0;
    int64_t first_row = 0;
  };

  // `rows` has room for all the tokens of all the `texts`.
  DecodingState(const Config& config, ops::Arena& arena, int64_t texts, int64_t rows, ops::DType compute);

  // Copies a text of which `source`, which may be this one, holds exactly `tokens`.
  void copy(ops::Kernels& kernels, const DecodingState& source, const Place& from, const Place& to,
            int64_t tokens) const;

  void zero_rows(ops::Kernels& kernels, int64_t first_row, int64_t rows) const;

  // Whether a text can go on from any of its earlier tokens, and not only from its last.
  bool can_rewind() const { return by_text_.empty(); }

  // By BufferId.
  std::span<const ops::Matrix> of(int64_t layer, size_t block) const { return buffers_[layer][block]; }
  const ops::Matrix& of(const SideValue& side) const { return sides_.at(&side); }

 private:
  std::vector<std::vector<std::vector<ops::Matrix>>> buffers_;
  std::map<const SideValue*, ops::Matrix> sides_;
  // The same matrices, by what they have a row for.
  std::vector<ops::Matrix> by_token_;
  std::vector<ops::Matrix> by_text_;
};

}  // namespace shardtune::model
