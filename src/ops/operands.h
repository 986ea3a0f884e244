#pragma once

#include <cstdint>

#include "ops/matrix.h"

// What the calls of several kernels are made of.
namespace shardtune::ops {

enum class Write : uint8_t { kOverwrite, kAdd };

// A factor of a matmul.
struct Operand {
  Operand(const Matrix& source = {}, bool is_transposed = false) : matrix(source), transposed(is_transposed) {}
  int64_t rows() const { return transposed ? matrix.cols : matrix.rows; }
  int64_t cols() const { return transposed ? matrix.rows : matrix.cols; }

  Matrix matrix;
  bool transposed;
};
inline Operand transposed(const Matrix& matrix) { return {matrix, true}; }

// One sequence. Its queries are its last `queries` positions, and each sees the keys up to its own.
struct Segment {
  bool begins_text() const { return queries == keys; }
  bool is_branch() const { return parent >= 0; }
  int64_t first_position() const { return keys - queries; }

  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t first_key = 0;
  int64_t keys = 0;
  int64_t text = 0;  // When generating, its row in any state that has one for each text.
  // A hint: its first `shared_keys` keys and values also lie from this row on, where the other texts of its prompt name
  // them too. A kernel that reads them there reads them once for all.
  int64_t first_shared_key = 0;
  int64_t shared_keys = 0;
  // A branch starts as an earlier segment does, and has rows only for the rest: `first_key` is `first_query`, while
  // `keys` is still its whole length. A tree's segments are in depth-first order, and its root begins a text.
  int64_t parent = -1;
  int64_t parent_rows = 0;  // How many of the parent's queries come before its own, from 1 on.
};

// The same part of each head, in a matrix whose rows hold heads side by side.
struct HeadParts {
  Matrix matrix;
  int64_t first = 0;  // The column at which the first head's part starts,
  int64_t pitch = 0;  // how far on the next head's does, which is 0 if they share one,
  int64_t step = 1;   // and the columns from one element to the next.
};

// Draws ops/noise.h's number for each element of a matrix that has a row for each token.
struct Draw {
  Matrix keys;        // [tokens, 1] in int32.
  uint32_t site = 0;  // Tells apart the places in a model that draw.
};

}  // namespace shardtune::ops
