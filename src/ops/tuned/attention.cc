#include <cmath>
#include <limits>

#include "ops/tuned/attention_trees.h"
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

// A thread's scratch memory.
struct ForwardMemory {
  float* keys;
  float* values;
  float* queries;
  float* out;
  float* scores;  // Probabilities replace the scores that they were made from.
};

template <typename T>
void attend_block(const Attention& call, const HeadTask& task, const QueryBlock& own, const ForwardMemory& memory) {
  const int64_t width = padded_width(call.head_dim);
  const int64_t row_words = width / kPerWord<T>;
  const int64_t columns = round_up(own.count, kColumnGroup);
  const auto queries = pack_columns<T>(task.queries_of(call.query, own.row, own.count), columns, memory.queries);
  float* const scores = memory.scores;
  float* const out = memory.out;
  RunningSoftmax softmax{};
  // Finite, since a window may hide all of the first block from a query.
  std::ranges::fill(softmax.max, std::numeric_limits<float>::lowest());

  Write write = Write::kOverwrite;
  for (const KeyBlock& keys : own.keys) {
    const int64_t depth = keys.depth_for(call, own.position, own.position + own.count);
    if (depth == 0) continue;
    const int64_t lead = keys.position - own.position;
    const auto masked = [&](Diagonal diagonal) { return lead == 0 ? diagonal : Diagonal::kNo; };
    block_matmul<T>({memory.keys + keys.row * row_words, row_words, 1}, queries, {scores, kAttentionBlock}, depth,
                    columns, width, Write::kOverwrite, masked(Diagonal::kKeysByQueries));
    limit_scores(call, scores, depth, columns, lead, [](WholeVector, int64_t, Vec) HWY_ATTR {});
    hide_padding(keys, depth, scores);
    fold_scores<T>(scores, depth, columns, lead, call.scale, softmax, scores);
    for (int64_t row = 0; write == Write::kAdd && row < own.count; ++row) {
      scale_row(out + row * width, width, softmax.shrink[row], out + row * width);
    }
    block_matmul<T>({scores, 1, kAttentionBlock}, {memory.values + keys.row * row_words, width}, {out, width},
                    round_up(own.count, kRowGroup), width, depth, std::exchange(write, Write::kAdd),
                    masked(Diagonal::kQueriesOverKeys));
  }

  const Matrix result = task.queries_of(call.out, own.row, own.count);
  for (int64_t row = 0; row < own.count; ++row) {
    scale_row(out + row * width, call.head_dim, 1 / softmax.sum[row], result.row<T>(row));
    call.log_sum_exp.row<float>(own.row + row)[task.head] = softmax.max[row] + std::log(softmax.sum[row]);
  }
}

template <typename T>
void attend(const Attention& call, const HeadTask& task, const ScratchPlan& plan, float* scratch) {
  const ForwardMemory memory{take(scratch, plan.key_floats), take(scratch, plan.key_floats),
                             take(scratch, plan.query_floats), take(scratch, plan.query_floats),
                             take(scratch, kBlockScores)};
  for (int64_t index = task.tree.root; index < task.tree.end; ++index) {
    const Segment& segment = call.segments[index];
    const int64_t padded_keys = round_up(own_keys(segment), kRowGroup);
    const int64_t first_word = task.packed.row_in(task.tree, index) * padded_width(call.head_dim) / kPerWord<T>;
    pack_rows<T>(task.keys_of(call.key, segment), padded_keys, memory.keys + first_word);
    pack_row_pairs<T>(task.keys_of(call.value, segment), padded_keys, memory.values + first_word);
    for (int64_t first = 0; first < segment.queries; first += kAttentionBlock)
      attend_block<T>(call, task, {call, task.packed, index, first}, memory);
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
  const PackedTrees packed(call.segments);
  const ScratchPlan plan(call, packed, /*per_key=*/2, /*per_query=*/2, /*scores=*/1);
  float* const scratch = per_thread_.get<float>(thread_count() * plan.floats);
  parallel_tasks(HeadTask::count(call, packed), [&](int64_t task) {
    const HeadTask head(call, packed, task);
    if (is_cached(call.segments[head.tree.root])) return;
    HWY_DYNAMIC_DISPATCH(attend_head)(call, head, plan, scratch + thread_index() * plan.floats);
  });
}

}  // namespace shardtune::ops::tuned
#endif
