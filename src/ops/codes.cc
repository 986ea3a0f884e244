#include "ops/codes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

namespace shardtune::ops {
namespace {

// From Dettmers et al., "QLoRA" (2023), appendix E.
constexpr std::array kNormalLevels = {-1.0F,          -0.6961928010F, -0.5250730515F, -0.3949174881F,
                                      -0.2844413817F, -0.1847734302F, -0.0910500363F, 0.0F,
                                      0.0795802996F,  0.1609302014F,  0.2461123019F,  0.3379152417F,
                                      0.4407098293F,  0.5626170039F,  0.7229568362F,  1.0F};

// From Dettmers et al., "8-bit Optimizers via Block-wise Quantization" (2022). Each decade is cut evenly, into half
// as many parts as the one above it, and a level lies in the middle of each part.
std::vector<float> dynamic_levels(bool is_signed) {
  std::vector<float> levels = {0, 1};
  double top = 1;
  for (int decade = 0, parts = is_signed ? 64 : 128; decade < 7; ++decade, parts /= 2, top /= 10) {
    for (int part = 0; part < parts; ++part) {
      levels.push_back(static_cast<float>(top * (0.1 + 0.9 * (part + 0.5) / parts)));
      if (is_signed) levels.push_back(-levels.back());
    }
  }
  std::ranges::sort(levels);
  return levels;
}

// A small float without infinities: a sign, an exponent and a mantissa, from the highest bit down.
std::vector<float> float_levels(int exponent_bits, int mantissa_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  std::vector<float> levels;
  for (const float sign : {1.0F, -1.0F}) {
    for (int exponent = 0; exponent < 1 << exponent_bits; ++exponent) {
      for (int mantissa = 0; mantissa < 1 << mantissa_bits; ++mantissa) {
        const int whole = mantissa + (exponent > 0 ? 1 << mantissa_bits : 0);
        levels.push_back(sign * std::ldexp(static_cast<float>(whole), std::max(exponent, 1) - bias - mantissa_bits));
      }
    }
  }
  return levels;
}

std::vector<float> fp8_levels() {
  std::vector<float> levels = float_levels(4, 3);
  levels[0x7f] = levels[0xff] = NAN;
  return levels;
}

struct Table {
  explicit Table(std::vector<float> rising) : levels(std::move(rising)) {
    for (size_t i = 1; i < levels.size(); ++i) boundaries.push_back((levels[i - 1] + levels[i]) / 2);
  }

  std::vector<float> levels;
  std::vector<float> boundaries;
};

const Table& table_of(Code code) {
  static const std::array tables = {Table({kNormalLevels.begin(), kNormalLevels.end()}),
                                    Table(dynamic_levels(/*is_signed=*/true)),
                                    Table(dynamic_levels(/*is_signed=*/false))};
  return tables.at(static_cast<size_t>(code));
}

}  // namespace

std::span<const float> levels_of(Code code) {
  static const std::vector<float> fp8 = fp8_levels();
  static const std::vector<float> fp4 = float_levels(2, 1);
  return code == Code::kFp8 ? fp8 : code == Code::kMxfp4 ? fp4 : table_of(code).levels;
}

std::span<const float> powers_of_two() {
  static const std::array<float, 256> powers = [] {
    std::array<float, 256> all{};
    for (int biased = 0; float& power : all) power = std::ldexp(1.0F, biased++ - 127);
    return all;
  }();
  return powers;
}

std::span<const float> boundaries_of(Code code) { return table_of(code).boundaries; }

}  // namespace shardtune::ops
