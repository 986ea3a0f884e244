#include "step/late_sum.h"

#include <bit>

namespace shardtune::step {

void LateSum::add(const ops::Matrix& values, std::span<const float> weights) {
  if (weights.empty()) return;
  if (used_ == terms_.size()) terms_.emplace_back();
  Terms& terms = terms_[used_++];
  if (terms.room < weights.size()) {
    // A step that was dropped may have left a copy on its way to the old memory.
    if (terms.values) kernels_.finish();
    terms.room = std::bit_ceil(2 * weights.size());
    terms.values = kernels_.allocate_pinned(static_cast<int64_t>(terms.room * sizeof(float)));
  }
  terms.weights.assign(weights.begin(), weights.end());
  kernels_.start_copy(values.flat(),
                      ops::host_matrix(std::span(reinterpret_cast<float*>(terms.values.get()), weights.size())));
}

double LateSum::value() const {
  if (used_ > 0) kernels_.finish();
  double sum = 0;
  for (const Terms& terms : std::span(terms_).first(used_)) {
    const auto* values = reinterpret_cast<const float*>(terms.values.get());
    double part = 0;
    for (size_t i = 0; i < terms.weights.size(); ++i) part += double{terms.weights[i]} * values[i];
    sum += part;
  }
  return sum;
}

}  // namespace shardtune::step
