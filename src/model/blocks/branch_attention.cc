#include "model/blocks/branch_attention.h"

#include <array>

namespace shardtune::model {
namespace {

// [queries | keys | values], as wide as those of `like`.
std::array<ops::Matrix, 3> split_heads(const ops::Matrix& all, const ops::Attention& like) {
  const int64_t queries = like.query.cols;
  const int64_t keys = like.key.cols;
  return {all.col_range(0, queries), all.col_range(queries, keys), all.col_range(queries + keys, keys)};
}

}  // namespace

// Whole sequences that go through the kernel together.
struct BranchAttention::Part {
  // Rows that a whole sequence takes from the micro-batch.
  struct Copy {
    ops::Matrix in_batch(const ops::Matrix& shared) const { return shared.row_range(from, count); }
    ops::Matrix in_part(const ops::Matrix& whole) const { return whole.row_range(to, count); }

    int64_t from;
    int64_t to;
    int64_t count;
    bool is_stem;  // Another sequence gives these rows their output.
  };

  std::vector<ops::Segment> segments;
  std::vector<Copy> copies;
  int64_t rows = 0;
};

BranchAttention::BranchAttention(Block& block, int64_t heads, int64_t query_width, int64_t key_width) {
  constexpr Buffer::Use kUse = Buffer::Use::kBranchScratch;
  const int64_t width = query_width + 2 * key_width;
  heads_ = block.reserve(kUse, width);
  out_ = block.reserve(kUse, query_width);
  log_sum_exp_ = block.reserve(kUse, heads, Buffer::Type::kFp32);
  grad_out_ = block.reserve(kUse, query_width);
  grad_heads_ = block.reserve(kUse, width);
  grad_sums_ = block.reserve(kUse, width, Buffer::Type::kFp32);
}

std::vector<BranchAttention::Part> BranchAttention::parts_of(const BlockCall& call) const {
  std::vector<Part> parts(1);
  for (size_t i = 0; i < call.segments.size(); ++i) {
    const ops::Segment& own = call.segments[i];
    const unit::Stem& stem = call.stems[i];
    const int64_t length = stem.rows + own.queries;
    if (parts.back().rows + length > call.whole_buffer(heads_).rows) parts.emplace_back();
    Part& part = parts.back();
    part.segments.push_back({part.rows, length, part.rows, length});
    if (stem.rows > 0) part.copies.push_back({stem.first_row, part.rows, stem.rows, /*is_stem=*/true});
    part.copies.push_back({own.first_query, part.rows + stem.rows, own.queries, /*is_stem=*/false});
    part.rows += length;
  }
  return parts;
}

ops::Attention BranchAttention::copy_out(const BlockCall& call, const ops::Attention& shared, const Part& part) const {
  ops::Attention whole = shared;
  std::tie(whole.query, whole.key, whole.value) =
      std::tuple_cat(split_heads(call.whole_buffer(heads_).top(part.rows), shared));
  whole.out = call.whole_buffer(out_).top(part.rows);
  whole.log_sum_exp = call.whole_buffer(log_sum_exp_).top(part.rows);
  whole.segments = part.segments;
  for (const Part::Copy& rows : part.copies) {
    for (const auto operand : {&ops::Attention::query, &ops::Attention::key, &ops::Attention::value})
      call.kernels().copy(rows.in_batch(shared.*operand), rows.in_part(whole.*operand));
  }
  return whole;
}

void BranchAttention::forward(const BlockCall& call, const ops::Attention& shared) const {
  ops::Kernels& kernels = call.kernels();
  if (call.stems.empty()) return kernels.attention(shared);
  for (const Part& part : parts_of(call)) {
    const ops::Attention whole = copy_out(call, shared, part);
    kernels.attention(whole);
    for (const Part::Copy& rows : part.copies) {
      if (rows.is_stem) continue;
      kernels.copy(rows.in_part(whole.out), rows.in_batch(shared.out));
      kernels.copy(rows.in_part(whole.log_sum_exp), rows.in_batch(shared.log_sum_exp));
    }
  }
}

void BranchAttention::backward(const BlockCall& call, const ops::Attention& shared,
                               const ops::AttentionGradients& grads) const {
  ops::Kernels& kernels = call.kernels();
  if (call.stems.empty()) return kernels.attention_backward(shared, grads);
  const ops::Matrix sums = call.buffer(grad_sums_);
  kernels.zero(sums);
  for (const Part& part : parts_of(call)) {
    const ops::Attention whole = copy_out(call, shared, part);
    const ops::Matrix grad_out = call.whole_buffer(grad_out_).top(part.rows);
    const ops::Matrix grad_heads = call.whole_buffer(grad_heads_).top(part.rows);
    for (const Part::Copy& rows : part.copies) {
      kernels.copy(rows.in_batch(shared.out), rows.in_part(whole.out));
      kernels.copy(rows.in_batch(shared.log_sum_exp), rows.in_part(whole.log_sum_exp));
      if (rows.is_stem) {
        kernels.zero(rows.in_part(grad_out));
      } else {
        kernels.copy(rows.in_batch(grads.out), rows.in_part(grad_out));
      }
    }
    const auto [query, key, value] = split_heads(grad_heads, shared);
    kernels.attention_backward(whole, {grad_out, query, key, value});
    for (const Part::Copy& rows : part.copies)
      kernels.copy(rows.in_part(grad_heads), rows.in_batch(sums), ops::Write::kAdd);
  }
  const auto [query, key, value] = split_heads(sums, shared);
  kernels.copy(query, grads.query);
  kernels.copy(key, grads.key);
  kernels.copy(value, grads.value);
}

}  // namespace shardtune::model
