#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/copy.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

// out = scale * in, with one scale per row or none.
void copy_rows(const Matrix& in, const Matrix& scales, const Matrix& out, Write write) {
  with_weight_type(in.type, [&]<typename In>(In) HWY_ATTR {
    with_weight_type(out.type, [&]<typename Out>(Out) HWY_ATTR {
      for (int64_t row = 0; row < out.rows; ++row) {
        const In* from = in.row<In>(row);
        Out* to = out.row<Out>(row);
        const Vec scale = splat(scales ? *scales.row<float>(row) : 1);
        if (write == Write::kAdd) {
          each_vector(out.cols, [&](auto at) HWY_ATTR { at.store(hn::MulAdd(at.load(from), scale, at.load(to)), to); });
        } else {
          each_vector(out.cols, [&](auto at) HWY_ATTR { at.store(hn::Mul(at.load(from), scale), to); });
        }
      }
    });
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(copy_rows);

namespace {

// Calls body(part) on several threads, where part(matrix) cuts the same piece out of any matrix of this shape.
template <typename Body>
void parallel_pieces(const Matrix& shape, const Body& body) {
  if (shape.rows == 1) {
    parallel_ranges(shape.cols, kElementsPerTask, [&](int64_t begin, int64_t end) {
      body([&](const Matrix& matrix) { return matrix.col_range(begin, end - begin); });
    });
  } else if (shape.cols > 0) {
    parallel_rows(shape.rows, shape.cols, [&](int64_t begin, int64_t end) {
      body([&](const Matrix& matrix) { return matrix.row_range(begin, end - begin); });
    });
  }
}

void copy_piece(const Matrix& in, const Matrix& out, Write write) {
  if (in.type != out.type || write == Write::kAdd) return HWY_DYNAMIC_DISPATCH(copy_rows)(in, {}, out, write);
  for (int64_t row = 0; row < out.rows; ++row) {
    std::ranges::copy(in.row_range(row, 1).bytes(), out.row_range(row, 1).data);
  }
}

}  // namespace

void TunedKernels::zero(Matrix out) {
  parallel_pieces(out, [&](const auto& part) {
    const Matrix piece = part(out);
    for (int64_t row = 0; row < piece.rows; ++row) std::ranges::fill(piece.row_range(row, 1).bytes(), std::byte{0});
  });
}

void TunedKernels::copy(Matrix in, Matrix out, Write write) {
  expect(in.size() == out.size() && (in.size() == 0 || in.rows == out.rows), "matrices of one shape");
  parallel_pieces(out, [&](const auto& part) { copy_piece(part(in), part(out), write); });
}

void TunedKernels::copy_heads(const HeadParts& in, const HeadParts& out, int64_t heads, int64_t width) {
  if (in.step != 1 || out.step != 1 || out.pitch == 0) return portable().copy_heads(in, out, heads, width);
  parallel_rows(out.matrix.rows, heads * width, [&](int64_t begin, int64_t end) {
    for (int64_t head = 0; head < heads; ++head) {
      const auto part = [&](const HeadParts& all) {
        return all.matrix.row_range(begin, end - begin).col_range(all.first + head * all.pitch, width);
      };
      copy_piece(part(in), part(out), Write::kOverwrite);
    }
  });
}

void TunedKernels::sum(std::span<const Matrix> vectors, float scale, Matrix out, Write write) {
  // The running sum of a stretch stays in the first-level cache.
  constexpr int64_t kStretch = 2048;
  parallel_ranges(out.cols, kStretch, [&](int64_t begin, int64_t end) {
    std::array<float, kStretch> memory;
    const Matrix total = host_matrix(std::span(memory).first(end - begin));
    for (const Matrix& vector : vectors) {
      copy_piece(vector.col_range(begin, total.cols), total,
                 &vector == vectors.data() ? Write::kOverwrite : Write::kAdd);
    }
    HWY_DYNAMIC_DISPATCH(copy_rows)(total, host_matrix(std::span(&scale, 1)), out.col_range(begin, total.cols), write);
  });
}

void TunedKernels::scale_rows(Matrix in, Matrix scales, Matrix out, Write write) {
  parallel_rows(out.rows, out.cols, [&](int64_t begin, int64_t end) {
    const int64_t rows = end - begin;
    HWY_DYNAMIC_DISPATCH(copy_rows)(in.row_range(begin, rows), scales.row_range(begin, rows),
                                    out.row_range(begin, rows), write);
  });
}

void TunedKernels::gather_rows(Matrix table, int64_t first_id, Matrix ids, Matrix out) {
  parallel_rows(out.rows, out.cols, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const int64_t row = *ids.row<int32_t>(token) - first_id;
      if (row >= 0 && row < table.rows) copy_piece(table.row_range(row, 1), out.row_range(token, 1), Write::kOverwrite);
    }
  });
}

void TunedKernels::scatter_add_rows(Matrix in, Matrix ids, int64_t first_id, Matrix table) {
  if (table.rows == 0) return;
  // Threads share out the table's rows, so tokens with one id are added in order.
  parallel_ranges(table.rows, ceil_div(table.rows, thread_count()), [&](int64_t begin, int64_t end) {
    for (int64_t token = 0; token < in.rows; ++token) {
      const int64_t row = *ids.row<int32_t>(token) - first_id;
      if (row >= begin && row < end) copy_piece(in.row_range(token, 1), table.row_range(row, 1), Write::kAdd);
    }
  });
}

}  // namespace shardtune::ops::tuned
#endif
