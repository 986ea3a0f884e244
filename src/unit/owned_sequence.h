#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "unit/packed_batch.h"

namespace shardtune::unit {

// A text that is in no data set, and so holds its own tokens.
struct OwnedSequence {
  // Only the answer is trained.
  static OwnedSequence of(std::span<const int32_t> prompt, std::span<const int32_t> answer) {
    OwnedSequence text{{prompt.begin(), prompt.end()}, std::vector<int32_t>(prompt.size(), -1)};
    text.ids.insert(text.ids.end(), answer.begin(), answer.end());
    text.labels.insert(text.labels.end(), answer.begin(), answer.end());
    return text;
  }

  Sequence view() const { return {ids, labels}; }

  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
};

}  // namespace shardtune::unit
