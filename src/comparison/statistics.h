#pragma once

#include <cstdint>
#include <span>

// Whether two models differ by more than the choice of rows could explain.
namespace shardtune::comparison {

// Of the rows on which both models have a value.
struct PairedTest {
  // NaN is a row without a value. The test is Student's, or where the rows say only yes or no, the exact sign test.
  static PairedTest of(std::span<const double> base, std::span<const double> tuned);

  // 1 if the tuned model's values are clearly higher, -1 if they are clearly lower, and otherwise 0. A verdict that
  // rests on any of several `tests` errs no more often than one in twenty times.
  int direction(int64_t tests) const;

  int64_t rows = 0;
  int64_t higher = 0;  // The rows on which the tuned model's value is, by more than rounding.
  int64_t lower = 0;
  double base_mean = 0;
  double tuned_mean = 0;
  double p_value = 1;  // Two-sided.
};

// The sign of `tuned - base`, or 0 if that is mere rounding or either is NaN.
int change_between(double base, double tuned);

}  // namespace shardtune::comparison
