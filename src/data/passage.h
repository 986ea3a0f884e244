#pragma once

#include <cstddef>

namespace shardtune::data {

// The bytes [begin, end) of an excerpt from a long text. The excerpt is tokenised whole, and the passage has the tokens
// that begin in it. With enough text on both sides, those are the tokens that the long text has there.
struct Passage {
  bool is_first() const { return begin == 0; }

  size_t begin = 0;
  size_t end = 0;
  bool is_last = false;
};

}  // namespace shardtune::data
