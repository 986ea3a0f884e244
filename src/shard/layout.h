#pragma once

#include <cstdint>
#include <vector>

#include "ops/fixed_point.h"
#include "shard/options.h"
#include "unit/unit.h"

namespace shardtune::shard {

// Elements [first, first + count) of a flat buffer.
struct Range {
  int64_t first = 0;
  int64_t count = 0;

  ops::Matrix of(const ops::Matrix& vector) const { return vector.col_range(first, count); }
};

// Calls body(range) on the ranges of at most `length` that cover [0, count).
template <typename Body>
void for_each_range(int64_t count, int64_t length, const Body& body) {
  for (int64_t first = 0; first < count; first += length) body(Range{first, std::min(length, count - first)});
}

// Where whole blocks lie once they are in a code, if they are.
inline Range in_code(const std::optional<ops::Code>& code, Range range) {
  return code ? Range{words_for(*code, range.first), words_for(*code, range.count)} : range;
}

// The words of those elements in fixed point.
inline Range in_fixed_point(Range range) { return {ops::kFixedWords * range.first, ops::kFixedWords * range.count}; }

// A run of one parameter's elements in a flat buffer.
struct Piece {
  int parameter = 0;  // In its unit.
  int64_t first = 0;  // In the parameter.
  int64_t count = 0;
  int64_t offset = 0;  // In the buffer, or in the range that was asked about.
};

// The one declared placement of a flat buffer.
struct Placement {
  bool operator==(const Placement&) const = default;

  bool trained = false;
  ops::DType type = ops::DType::kF32;  // In which the model sees the weights.
  int owners = 1;                      // The ranks over which it is cut. With 1, each rank owns all of it.
  bool weights_sharded = false;        // Otherwise each rank also keeps the weights that it does not own,
  bool grads_sharded = false;          // and likewise their gradients until the step's end.
  bool fp8 = false;                    // The weights are gathered in fp8.
  std::optional<ops::Code> code;       // They are kept and gathered in this, and decoded for each use.
  bool coded_state = false;            // The optimizer's vectors are kept in their codes.
  bool second_rate = false;
  bool whole_matrices = false;  // It holds hidden matrices, and the optimizer needs each of them whole.
};

// How the parameters of a unit that are placed alike lie in one flat buffer, of which each owner has an equal shard.
// Every parameter and every shard starts on a block boundary. The gaps hold zeros.
struct FlatLayout : Placement {
  // For a rank of those that share a copy.
  Range owned_by(int rank) const { return {owners == 1 ? 0 : rank * shard_elements, shard_elements}; }
  Range all() const { return {0, elements}; }

  // There may be none.
  std::vector<Piece> pieces_in(Range range) const;

  // Zeroes what no parameter covers in `values`, which holds `range`.
  void zero_gaps(ops::Kernels& kernels, Range range, const ops::Matrix& values) const;

  std::vector<Piece> parameters;  // Each one whole.
  int64_t shard_elements = 0;
  int64_t elements = 0;
};

// `ranks` share one copy of the unit.
std::vector<FlatLayout> lay_out(const unit::Unit& unit, const StoreOptions& options, int ranks);

// Whether an entry of `keep_whole` means this parameter: a number is the most elements, and anything else a pattern.
bool keeps_whole(const std::string& entry, const unit::Parameter& parameter);

}  // namespace shardtune::shard
