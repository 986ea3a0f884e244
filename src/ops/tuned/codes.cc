// Table lookups, which vector instructions do not speed up. The operations are correctly rounded, so every CPU gives
// the same codes.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

namespace shardtune::ops::tuned {
namespace {

// Finds a value's code from its upper 16 bits. No two boundaries share theirs, so one comparison settles the rest.
class CodeFinder {
 public:
  explicit CodeFinder(Code code) : boundaries_(boundaries_of(code).begin(), boundaries_of(code).end()) {
    for (uint32_t upper = 0; upper < lowest_.size(); ++upper) {
      const float least = std::min(std::bit_cast<float>(upper << 16), std::bit_cast<float>((upper << 16) | 0xffff));
      lowest_[upper] = static_cast<uint8_t>(std::ranges::lower_bound(boundaries_, least) - boundaries_.begin());
    }
    boundaries_.push_back(std::numeric_limits<float>::infinity());
  }

  static const CodeFinder& of(Code code) {
    static const std::array finders = {CodeFinder(Code::kNf4), CodeFinder(Code::kSigned8),
                                       CodeFinder(Code::kUnsigned8)};
    return finders.at(static_cast<size_t>(code));
  }

  uint8_t operator()(float value) const {
    const uint8_t code = lowest_[std::bit_cast<uint32_t>(value) >> 16];
    return code + (boundaries_[code] < value ? 1 : 0);
  }

 private:
  std::vector<float> boundaries_;
  std::array<uint8_t, 1 << 16> lowest_{};
};

// As integers, magnitudes compare as they do as floats, and NaN wins.
float largest_magnitude(std::span<const float> values) {
  uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, std::bit_cast<uint32_t>(value) & 0x7fffffffU);
  return std::bit_cast<float>(std::max(largest, std::bit_cast<uint32_t>(kLeastMagnitude)));
}

void quantise_block(Code code, const CodeFinder& find, const float* values, float* words) {
  auto* bytes = reinterpret_cast<uint8_t*>(words);
  float* magnitudes = words + code_words(code);
  for (int64_t first = 0; first < kBlockElements; first += group_of(code)) {
    const std::span group(values + first, group_of(code));
    const float magnitude = largest_magnitude(group);
    *magnitudes++ = magnitude;
    for (size_t i = 0; i < group.size(); i += 2) {
      const uint8_t even = find(group[i] / magnitude);
      const uint8_t odd = find(group[i + 1] / magnitude);
      *bytes++ = code == Code::kNf4 ? even | odd << 4 : even;
      if (code != Code::kNf4) *bytes++ = odd;
    }
  }
}

void dequantise_block(Code code, const float* levels, const float* words, float* values) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(words);
  const float* magnitudes = words + code_words(code);
  const int64_t size = group_of(code);
  for (int64_t group = 0; group < kBlockElements / size; ++group) {
    const float scale =
        code == Code::kMxfp4 ? powers_of_two()[reinterpret_cast<const uint8_t*>(magnitudes)[group]] : magnitudes[group];
    if (bits_of(code) == 8) {
      for (int64_t i = 0; i < size; ++i) *values++ = levels[*bytes++] * scale;
      continue;
    }
    std::array<float, 16> scaled;
    for (size_t i = 0; i < scaled.size(); ++i) scaled[i] = levels[i] * scale;
    for (int64_t pair = 0; pair < size / 2; ++pair, ++bytes) {
      *values++ = scaled[*bytes & 15];
      *values++ = scaled[*bytes >> 4];
    }
  }
}

}  // namespace

void TunedKernels::quantise(Code code, Matrix blocks, Matrix packed) {
  expect(blocks.type == DType::kF32, "fp32 values to quantise");
  const CodeFinder& find = CodeFinder::of(code);
  parallel_rows(blocks.rows, kBlockElements, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      quantise_block(code, find, blocks.row<float>(row), packed.row<float>(row));
  });
}

void TunedKernels::dequantise(Code code, Matrix packed, Matrix blocks) {
  const float* levels = levels_of(code).data();
  parallel_rows(blocks.rows, kBlockElements, [&](int64_t begin, int64_t end) {
    std::array<float, kBlockElements> wide;
    for (int64_t row = begin; row < end; ++row) {
      const bool narrow = blocks.type != DType::kF32;
      dequantise_block(code, levels, packed.row<float>(row), narrow ? wide.data() : blocks.row<float>(row));
      if (narrow) copy(host_matrix(std::span<float>(wide)), blocks.row_range(row, 1), Write::kOverwrite);
    }
  });
}

}  // namespace shardtune::ops::tuned
