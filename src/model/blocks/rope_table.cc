#include "model/blocks/rope_table.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardtune::model {
namespace {

constexpr int64_t kRowsAtOnce = 256;

}  // namespace

RopeTable::RopeTable(const Rope& rope, ops::Kernels& kernels, ops::Arena& arena, int64_t positions, int64_t pass_tokens)
    : rope_(rope),
      kernels_(kernels),
      forms_(rope.long_from > 0 ? 2 : 1),
      table_(arena.matrix(positions * forms_, 2 * std::ssize(rope.frequencies) + (rope.query_period > 0 ? 1 : 0),
                          ops::DType::kF32)),
      angles_(arena.matrix(pass_tokens, table_.cols, ops::DType::kF32)),
      rows_(arena.matrix(pass_tokens, 1, ops::DType::kI32)) {
  if (!arena.is_real()) return;
  host_angles_.resize(kRowsAtOnce * table_.cols);
  host_rows_.reserve(pass_tokens);
  host_rows_.resize(table_.rows);
  std::iota(host_rows_.begin(), host_rows_.end(), 0);
  compute(table_);
}

void RopeTable::load(std::span<const unit::PackedBatch> batches) {
  host_rows_.clear();
  for (const unit::PackedBatch& batch : batches) {
    for (size_t i = 0; i < batch.segments.size(); ++i) {
      const ops::Segment& segment = batch.segments[i];
      const int64_t form = forms_ > 1 && batch.whole_lengths[i] >= rope_.long_from ? 1 : 0;
      for (const int32_t position : std::span(batch.positions).subspan(segment.first_query, segment.queries)) {
        host_rows_.push_back(position * forms_ + form);
      }
    }
  }
  const int64_t tokens = std::ssize(host_rows_);
  if (tokens == 0) return;
  if (std::ranges::max(host_rows_) >= table_.rows) return compute(angles_);
  kernels_.copy(ops::host_matrix(std::span(host_rows_)), rows_.top(tokens).flat());
  kernels_.gather_rows(table_, 0, rows_.top(tokens), angles_.top(tokens));
}

// Writes the angles that `host_rows_` stand for.
void RopeTable::compute(const ops::Matrix& out) {
  const int64_t pairs = out.cols / 2;
  for (int64_t first = 0; first < std::ssize(host_rows_); first += kRowsAtOnce) {
    const int64_t count = std::min(kRowsAtOnce, std::ssize(host_rows_) - first);
    const std::span values = std::span(host_angles_).first(count * out.cols);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t position = host_rows_[first + i] / forms_;
      const std::vector<float>& frequencies =
          host_rows_[first + i] % forms_ == 0 ? rope_.frequencies : rope_.long_frequencies;
      float* cosines = &values[i * out.cols];
      for (int64_t j = 0; j < pairs; ++j) {
        sincosf(static_cast<float>(position) * frequencies[j], cosines + pairs + j, cosines + j);
      }
      for (float& value : std::span(cosines, 2 * pairs)) value *= rope_.gain;
      if (rope_.query_period == 0) continue;
      const int64_t periods = position / rope_.query_period;
      cosines[2 * pairs] = 1 + rope_.query_growth * std::log1p(static_cast<float>(periods));
    }
    kernels_.copy(ops::host_matrix(values, count), out.row_range(first, count));
  }
}

}  // namespace shardtune::model
