#include <cmath>
#include <limits>

#include "ops/tuned/attention_tasks.h"
#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/attention.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/block_matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

// Each query's softmax over the keys seen so far.
struct RunningSoftmax {
  HWY_ALIGN float max[kAttentionBlock];
  HWY_ALIGN float sum[kAttentionBlock];
  HWY_ALIGN float shrink[kAttentionBlock];  // What the newest block's max did to earlier terms.
};

// Turns `scores` [keys, queries] into exp(score - running max). Keys run down the rows, so that a vector holds several
// queries and no reduction crosses lanes. `lead` is the first key's position less the first query's.
template <typename T>
HWY_INLINE void fold_scores(float* scores, int64_t keys, int64_t queries, int64_t lead, float scale,
                            RunningSoftmax& softmax, float* probs) {
  for (int64_t query = 0; query < queries; query += kLanes) {
    const auto score = [&](int64_t key) HWY_ATTR {
      const Vec raw = hn::Load(kFloats, scores + key * kAttentionBlock + query);
      return hide_future(hn::Mul(raw, splat(scale)), lead + key - query);
    };
    const Vec old_max = hn::Load(kFloats, softmax.max + query);
    Vec max = old_max;
    for (int64_t key = 0; key < keys; key += 2) max = hn::Max(max, hn::Max(score(key), score(key + 1)));

    Vec sum = splat(0);
    for (int64_t key = 0; key < keys; key += 2) {
      const Vec even = exp(hn::Sub(score(key), max));
      const Vec odd = exp(hn::Sub(score(key + 1), max));
      sum = hn::Add(sum, hn::Add(even, odd));
      store_row_pair<T>(even, odd, key, {probs + query, kAttentionBlock});
    }
    const Vec shrink = exp(hn::Sub(old_max, max));
    hn::Store(hn::MulAdd(hn::Load(kFloats, softmax.sum + query), shrink, sum), kFloats, softmax.sum + query);
    hn::Store(shrink, kFloats, softmax.shrink + query);
    hn::Store(max, kFloats, softmax.max + query);
  }
}

template <typename T>
HWY_INLINE void scale_row(const float* in, int64_t width, float scale, T* out) {
  each_vector(width, [&](auto at) HWY_ATTR { at.store(hn::Mul(at.load(in), splat(scale)), out); });
}

template <typename T>
void attend(const Attention& call, const HeadTask& task, const ScratchPlan& plan, float* scratch) {
  const Segment& segment = task.segment;
  const int64_t width = padded_width(call.head_dim);
  const int64_t padded_keys = round_up(segment.keys, kRowGroup);
  const LeftWords keys = pack_rows<T>(task.keys_of(call.key), padded_keys, take(scratch, plan.key_floats));
  const auto values = pack_row_pairs<T>(task.keys_of(call.value), padded_keys, take(scratch, plan.key_floats));
  float* const query_memory = take(scratch, plan.query_floats);
  float* const out = take(scratch, plan.query_floats);
  // Probabilities replace the scores that they were made from.
  float* const scores = take(scratch, kBlockScores);

  for (int64_t first = 0; first < segment.queries; first += kAttentionBlock) {
    const int64_t count = std::min(kAttentionBlock, segment.queries - first);
    const int64_t columns = round_up(count, kColumnGroup);
    const int64_t position = segment.keys - segment.queries + first;
    const auto queries = pack_columns<T>(task.queries_of(call.query, first, count), columns, query_memory);
    RunningSoftmax softmax{};
    // Finite, since a window may hide all of the first block from a query.
    std::ranges::fill(softmax.max, std::numeric_limits<float>::lowest());

    const int64_t start = first_seen_block(call, position);
    for (int64_t key = start; key < position + count; key += kAttentionBlock) {
      const int64_t depth = round_up(std::min(kAttentionBlock, position + count - key), kRowGroup);
      const auto masked = [&](Diagonal diagonal) { return key == position ? diagonal : Diagonal::kNo; };
      block_matmul<T>({keys.words + key * keys.row_stride, keys.row_stride, 1}, queries, {scores, kAttentionBlock},
                      depth, columns, width, Write::kOverwrite, masked(Diagonal::kKeysByQueries));
      limit_scores(call, scores, depth, columns, key - position, [](WholeVector, int64_t, Vec) HWY_ATTR {});
      fold_scores<T>(scores, depth, columns, key - position, call.scale, softmax, scores);
      for (int64_t row = 0; key > start && row < count; ++row) {
        scale_row(out + row * width, width, softmax.shrink[row], out + row * width);
      }
      block_matmul<T>({scores, 1, kAttentionBlock}, {values.words + key / kPerWord<T> * width, width}, {out, width},
                      round_up(count, kRowGroup), width, depth, key == start ? Write::kOverwrite : Write::kAdd,
                      masked(Diagonal::kQueriesOverKeys));
    }

    const Matrix result = task.queries_of(call.out, first, count);
    for (int64_t row = 0; row < count; ++row) {
      scale_row(out + row * width, call.head_dim, 1 / softmax.sum[row], result.row<T>(row));
      call.log_sum_exp.row<float>(segment.first_query + first + row)[task.head] =
          softmax.max[row] + std::log(softmax.sum[row]);
    }
  }
}

void attend_head(const Attention& call, const HeadTask& task, const ScratchPlan& plan, float* scratch) {
  with_activation_type(call.query.type, [&]<typename T>(T) HWY_ATTR { attend<T>(call, task, plan, scratch); });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(attend_head);

void TunedKernels::attention(const Attention& call) {
  if (call.dropout > 0) return portable().attention(call);
  const auto is_cached = [&](const Segment& segment) { return goes_on_by_one(call, segment); };
  if (std::ranges::any_of(call.segments, is_cached)) attend_to_cache(call, per_thread_);
  if (std::ranges::all_of(call.segments, is_cached)) return;
  const ScratchPlan plan(call, /*per_key=*/2, /*per_query=*/2, /*scores=*/1);
  float* const scratch = per_thread_.get<float>(thread_count() * plan.floats);
  parallel_tasks(HeadTask::count(call), [&](int64_t task) {
    const HeadTask head(call, task);
    if (is_cached(head.segment)) return;
    HWY_DYNAMIC_DISPATCH(attend_head)(call, head, plan, scratch + thread_index() * plan.floats);
  });
}

}  // namespace shardtune::ops::tuned
#endif
