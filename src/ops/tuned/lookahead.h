#pragma once

#include <hwy/cache_control.h>

#include <array>
#include <cstdint>

#include "ops/matrix.h"

namespace shardtune::ops::tuned {

// Memory that is needed soon, for an inner loop to prefetch a line at a time. Asked for all at once, the lines would
// take all of the cache's miss buffers, and the arithmetic would wait for them.
class Lookahead {
 public:
  // Up to four times. The matrices are fetched in this order.
  void add(const Matrix& matrix) {
    const int64_t size = bytes_of(matrix.type);
    if (matrix.size() > 0) regions_[count_++] = {matrix.data, matrix.rows, matrix.cols * size, matrix.stride * size};
  }

  // Makes no call, which would cost the caller its vector registers.
  HWY_INLINE void fetch_line() {
    if (HWY_UNLIKELY(line_ >= row_end_)) {
      if (current_ == count_) return;
      Region& region = regions_[current_];
      line_ = region.row - reinterpret_cast<uintptr_t>(region.row) % kLine;
      row_end_ = region.row + region.row_bytes;
      region.row += region.stride_bytes;
      if (--region.rows == 0) ++current_;
    }
    hwy::Prefetch(line_);
    line_ += kLine;
  }

 private:
  static constexpr int64_t kLine = 64;

  struct Region {
    const std::byte* row;
    int64_t rows;
    int64_t row_bytes;
    int64_t stride_bytes;
  };

  std::array<Region, 4> regions_{};
  size_t count_ = 0;
  size_t current_ = 0;
  const std::byte* line_ = nullptr;
  const std::byte* row_end_ = nullptr;
};

}  // namespace shardtune::ops::tuned
