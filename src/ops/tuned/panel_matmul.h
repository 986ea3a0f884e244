#pragma once

#include <algorithm>

#include "base/quantity.h"
#include "ops/kernels.h"
#include "ops/tuned/parallel.h"
#include "ops/tuned/scratch.h"

// Matmuls that lay the right operand out in narrow panels as they go, reading it in whatever type it is stored.
// A block of panels stays in a thread's second-level cache while all the rows of the left operand pass by it.
// How an element is summed depends on the depth alone, and so not on the threads or on the other rows.
namespace shardtune::ops::tuned {

// The most additions, and the deepest, that are made while their part of the result is still in the nearest cache.
constexpr int64_t kMostAdditions = 3;
constexpr int64_t kDeepestAddition = 64;

// All of them, or else none.
inline std::span<const ThinMatmul> fusable_additions(const WeightMatmul& call) {
  const auto fits = [](const ThinMatmul& thin) {
    return thin.a.type == DType::kF32 && thin.a.cols <= kDeepestAddition;
  };
  const bool all_fit = std::ssize(call.additions) <= kMostAdditions && std::ranges::all_of(call.additions, fits);
  return call.additions.first(all_fit ? call.additions.size() : 0);
}

// out = scale * a b + the additions, with nothing empty. Activations are fp32, except in bf16_matmul.h.
struct MatmulCall {
  Operand a;
  Operand b;
  Matrix out;
  Write write;
  float scale;
  std::span<const ThinMatmul> additions;
  Matrix panels;  // Of `b`, if it is packed already.
};

// False, with nothing done, where oneDNN is the better choice.
bool multiply_in_fp32_panels(const MatmulCall& call, Scratch& per_thread);

void multiply_in_int8_panels(const MatmulCall& call, Scratch& shared, Scratch& per_thread);

struct Span {
  int64_t first;
  int64_t count;

  int64_t end() const { return first + count; }
};

// Up to this many rows, a weight is better read where it lies than laid out in panels.
constexpr int64_t kFewRows = 128;
// The same for a weight [inputs, outputs], whose panels take no transposing.
constexpr int64_t kFewRowsUntransposed = 5;

inline bool has_few_rows(const Operand& a, const Operand& b) {
  return !a.transposed && a.rows() <= (b.transposed ? kFewRows : kFewRowsUntransposed);
}

// For operands of which that holds. The second does one thread's share, in scratch memory of kFewRowsFloats.
constexpr int64_t kFewRowsFloats = 208 << 10;
void multiply_few_rows(const MatmulCall& call, Scratch& per_thread);
void multiply_few_rows(const MatmulCall& call, Span cols, float* scratch);

// The `index`th of `parts` nearly equal spans of [0, count), cut at multiples of `unit`. It may be empty.
inline Span part_of(int64_t count, int64_t unit, int64_t parts, int64_t index) {
  const int64_t units = ceil_div(count, unit);
  const int64_t first = std::min(count, units * index / parts * unit);
  return {first, std::min(count, units * (index + 1) / parts * unit) - first};
}

// Shares `out` among the threads, and calls body(rows, columns) for blocks of at most `most_cols` columns.
template <typename Body>
void parallel_blocks(const Matrix& out, int64_t tile_rows, int64_t panel_cols, int64_t most_cols, const Body& body) {
  const int64_t threads = thread_count();
  const int64_t panels = ceil_div(out.cols, panel_cols);
  const int64_t fewest_blocks = ceil_div(panels, std::max<int64_t>(most_cols / panel_cols, 1));
  // Each cut of the rows packs the right operand again, and each cut of the columns reads the left one again.
  int64_t row_parts = 1;
  for (int64_t parts = 2; parts <= threads; ++parts) {
    const int64_t block_cols = out.cols / round_up(fewest_blocks, threads / row_parts);
    if (threads % parts == 0 && out.rows / parts > 4 * block_cols) row_parts = parts;
  }
  const int64_t col_parts = round_up(fewest_blocks, threads / row_parts);
  parallel_tasks(row_parts * col_parts, [&](int64_t task) {
    const Span rows = part_of(out.rows, tile_rows, row_parts, task % row_parts);
    const Span cols = part_of(out.cols, panel_cols, col_parts, task / row_parts);
    if (rows.count > 0 && cols.count > 0) body(rows, cols);
  });
}

}  // namespace shardtune::ops::tuned
