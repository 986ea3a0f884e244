#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace shardtune::ops {

// A sum of non-negative doubles that is rounded only when read, so that neither the order of the terms nor their
// split over threads, tiles or ranks can change it. Plain bytes: it may be sent to another rank as it is.
class ExactSum {
 public:
  void add(double term) {
    const auto bits = std::bit_cast<uint64_t>(term);
    const int exponent = static_cast<int>(bits >> 52) & 0x7ff;
    if (exponent == 0x7ff) ++non_finite_terms_;
    // Zero and subnormals, which no square of a float is, add nothing.
    if (exponent == 0x7ff || exponent == 0) return;
    const uint64_t mantissa = (bits & (kHiddenBit - 1)) | kHiddenBit;
    bins_[exponent / kExponentsPerBin] += Wide{mantissa} << (exponent % kExponentsPerBin);
  }

  void add(const ExactSum& other) {
    for (size_t bin = 0; bin < bins_.size(); ++bin) bins_[bin] += other.bins_[bin];
    non_finite_terms_ += other.non_finite_terms_;
  }

  // NaN if any term was not finite.
  double value() const {
    if (non_finite_terms_ > 0) return std::numeric_limits<double>::quiet_NaN();
    double sum = 0;
    for (int bin = 0; bin < std::ssize(bins_); ++bin) {
      sum += std::ldexp(static_cast<double>(bins_[bin]), bin * kExponentsPerBin - 1075);
    }
    return sum;
  }

 private:
  using Wide = __uint128_t;
  static constexpr uint64_t kHiddenBit = uint64_t{1} << 52;
  static constexpr int kExponentsPerBin = 32;  // Leaves each bin room for 2^44 terms.

  std::array<Wide, 2048 / kExponentsPerBin> bins_{};
  Wide non_finite_terms_ = 0;
};

}  // namespace shardtune::ops
