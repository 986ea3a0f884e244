// ATen's FlashAttention for sequences of any lengths. Its causal mask ends at each sequence's last key, as ours does.
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "ops/gpu/attention_limits.h"
#include "ops/gpu/library/library_kernels.h"

namespace shardtune::ops::gpu {
namespace {

// Where each segment's queries or keys start, counted from the first's, and where the last's end.
std::vector<int32_t> starts_of(std::span<const Segment> segments, int64_t Segment::* count) {
  std::vector<int32_t> starts = {0};
  for (const Segment& segment : segments) starts.push_back(starts.back() + static_cast<int32_t>(segment.*count));
  return starts;
}

int64_t most_queries_of(std::span<const Segment> segments) {
  return std::ranges::max(segments, {}, &Segment::queries).queries;
}

// The keys before its own that a query sees.
std::optional<int64_t> window_before(const Attention& call) {
  return call.window > 0 ? std::optional(call.window - 1) : std::nullopt;
}

}  // namespace

// It has no cap, no fp32, and other dropout than ours. It reads 16 bytes at a time, and does not check that it can.
bool LibraryKernels::suits_flash(const Attention& call) const {
  const auto is_aligned = [](const Matrix& matrix) {
    return matrix.type == DType::kBF16 && matrix.stride % 8 == 0 && reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
  };
  return has_bf16() && call.score_cap == 0 && call.dropout == 0 && flash_takes_heads_of(call.head_dim) &&
         std::ranges::all_of(std::array{call.query, call.key, call.value, call.out}, is_aligned) &&
         std::ranges::all_of(call.segments, &Segment::queries);
}

void LibraryKernels::flash_attention(const Attention& call) {
  const auto by_head = [&](const Matrix& matrix) { return view_(matrix).unflatten(1, {-1, call.head_dim}); };
  // A cache has spare rows after each text, so the keys are given by their starts and their counts.
  std::vector<int32_t> keys;
  std::vector<int32_t> counts;
  for (const Segment& segment : call.segments) {
    const int64_t seen = call.window > 0 ? std::min(segment.keys, segment.queries + call.window - 1) : segment.keys;
    keys.push_back(static_cast<int32_t>(segment.first_key + segment.keys - seen));
    counts.push_back(static_cast<int32_t>(seen));
  }
  keys.push_back(keys.back() + counts.back());
  const int64_t most_keys = std::ranges::max(counts);
  const int64_t most_queries = most_queries_of(call.segments);
  std::vector<int32_t> all = starts_of(call.segments, &Segment::queries);
  all.insert(all.end(), keys.begin(), keys.end());
  all.insert(all.end(), counts.begin(), counts.end());
  const std::vector<at::Tensor> places = table(std::move(all)).split(std::ssize(keys));

  // Lone queries see all the keys that are left. Only without a window does ATen take the heads that share a key head
  // together, and deal a long text's keys to several thread blocks. Its results are laid out as ever.
  const auto results = at::_flash_attention_forward(
      by_head(call.query), by_head(call.key), by_head(call.value), places[0], places[1], most_queries, most_keys,
      /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, call.scale,
      most_queries > 1 ? window_before(call) : std::nullopt, /*window_size_right=*/std::nullopt, places[2]);
  by_head(call.out).copy_(std::get<0>(results));
  view_(call.log_sum_exp).copy_(std::get<1>(results).t());
}

void LibraryKernels::flash_attention_backward(const Attention& call, const AttentionGradients& grads) {
  constexpr int64_t kSpareRowsEach = 128;
  for (std::span rest = call.segments; !rest.empty();) {
    size_t count = 0;
    for (int64_t room = call.query.rows + kFlashSpareRows; count < rest.size(); ++count) {
      room -= rest[count].queries + kSpareRowsEach;
      if (room < 0) break;
    }
    flash_samples_backward(call, grads, rest.first(count));
    rest = rest.subspan(count);
  }
}

void LibraryKernels::flash_samples_backward(const Attention& call, const AttentionGradients& grads,
                                            std::span<const Segment> samples) {
  // Unfolded branches have more keys than queries.
  const std::vector<int32_t> queries = starts_of(samples, &Segment::queries);
  const std::vector<int32_t> keys = starts_of(samples, &Segment::keys);
  const auto own = [&](const Matrix& all) { return view_(all.row_range(samples.front().first_query, queries.back())); };
  const auto by_head = [&](const Matrix& all) { return own(all).unflatten(1, {-1, call.head_dim}); };
  const auto keys_by_head = [&](const Matrix& all) {
    return view_(all.row_range(samples.front().first_key, keys.back())).unflatten(1, {-1, call.head_dim});
  };
  const int64_t most_keys = std::ranges::max(samples, {}, &Segment::keys).keys;
  // Only dropout reads these.
  const at::Tensor random_state = at::empty({2}, on_gpu(at::kUInt64));
  const at::Tensor unused = at::empty({}, on_gpu(at::kUInt64));
  const auto [query, key, value] = at::_flash_attention_backward(
      by_head(grads.out), by_head(call.query), keys_by_head(call.key), keys_by_head(call.value), by_head(call.out),
      own(call.log_sum_exp).t().contiguous(), table(queries), table(keys), most_queries_of(samples), most_keys,
      /*dropout_p=*/0, /*is_causal=*/true, random_state, unused, call.scale, window_before(call));

  // Most often the three are all the columns of one matrix, which one launch fills.
  Matrix all = grads.query;
  all.cols += grads.key.cols + grads.value.cols;
  if (all.cols == all.stride && all.col_range(grads.query.cols, 0).data == grads.key.data &&
      all.col_range(all.cols - grads.value.cols, 0).data == grads.value.data) {
    at::Tensor together = own(all);
    at::cat_out(together, {query.flatten(1), key.flatten(1), value.flatten(1)}, 1);
  } else {
    by_head(grads.query).copy_(query);
    keys_by_head(grads.key).copy_(key);
    keys_by_head(grads.value).copy_(value);
  }
}

}  // namespace shardtune::ops::gpu
