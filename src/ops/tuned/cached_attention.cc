// Attention for the texts that go on by one token. The cache is read once, where it lies, for all the query heads that
// share a key head. The blocks of keys and the order of the sums are those of attention.cc.
#include <cmath>
#include <limits>

#include "ops/tuned/attention_tasks.h"
#include "ops/tuned/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/cached_attention.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/panel-inl.h"
#include "ops/tuned/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

// Three heads by four vectors of their results fill the registers of AVX2.
constexpr int kHeadsPerTile = 3;
constexpr int kValueVectors = 4;
constexpr int64_t kKeysPerTile = 2 * kLanes;
// A block's scores, and room for a tile that starts at the last of them.
constexpr int64_t kScoresPitch = kAttentionBlock + kKeysPerTile;

// The query heads of one text that share a key head, in fp32.
struct HeadGroup {
  static int64_t floats(int64_t heads, int64_t head_dim) {
    return round_up(heads * (2 * head_dim + kScoresPitch + 2) + kKeysPerTile * head_dim, kColumnGroup);
  }

  HeadGroup(int64_t count, int64_t width, float* scratch)
      : heads(count),
        head_dim(width),
        queries(take(scratch, heads * head_dim)),
        results(take(scratch, heads * head_dim)),
        scores(take(scratch, heads * kScoresPitch)),
        last_keys(take(scratch, kKeysPerTile * head_dim)),
        max(take(scratch, heads)),
        sum(scratch) {}

  int64_t heads;
  int64_t head_dim;
  float* queries;    // [heads, head_dim]
  float* results;    // [heads, head_dim], not yet divided by `sum`.
  float* scores;     // [heads, kScoresPitch]
  float* last_keys;  // Room for a tile's keys, for when fewer are left.
  float* max;        // These two are the running softmax of each head.
  float* sum;
};

// Calls body(first head, the number of heads as a type) for tiles of nearly equal size.
template <typename Body>
HWY_INLINE void each_head_tile(int64_t heads, const Body& body) {
  const int64_t tiles = ceil_div(heads, kHeadsPerTile);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const Span own = part_of(heads, 1, tiles, tile);
    if (own.count == 1) body(own.first, std::integral_constant<int, 1>());
    if (own.count == 2) body(own.first, std::integral_constant<int, 2>());
    if (own.count == 3) body(own.first, std::integral_constant<int, 3>());
  }
}

template <typename T>
HWY_INLINE void prefetch_rows(const Matrix& head, int64_t first, int64_t count) {
  for (int64_t row = first; row < first + count; ++row) prefetch_bytes(head.row<T>(row), head.cols * sizeof(T));
}

// The raw scores of kKeysPerTile keys.
template <typename T, int kHeads>
HWY_INLINE void score_tile(const T* keys, int64_t stride, const float* queries, int64_t head_dim, float* scores) {
  Vec sums[kHeads][2];
  HWY_UNROLL(3) for (int head = 0; head < kHeads; ++head) sums[head][0] = sums[head][1] = splat(0);
  for (int64_t first = 0; first < head_dim; first += kColumnsPerStep<T>) {
    HWY_UNROLL(2) for (int v = 0; v < 2; ++v) {
      each_column(keys + v * kLanes * stride + first, stride, [&](int k, Vec column) HWY_ATTR {
        HWY_UNROLL(3) for (int head = 0; head < kHeads; ++head) {
          sums[head][v] = hn::MulAdd(splat(queries[head * head_dim + first + k]), column, sums[head][v]);
        }
      });
    }
  }
  HWY_UNROLL(3) for (int head = 0; head < kHeads; ++head) {
    HWY_UNROLL(2) for (int v = 0; v < 2; ++v) {
      hn::StoreU(sums[head][v], kFloats, scores + head * kScoresPitch + v * kLanes);
    }
  }
}

// Writes the raw scores from `column` on, and rubbish for up to a tile after them. Fetches `values` meanwhile.
template <typename T>
HWY_NOINLINE HWY_FLATTEN void score_keys(const HeadGroup& group, const Matrix& keys, const Matrix& values,
                                         int64_t column) {
  for (int64_t first = 0; first < keys.rows; first += kKeysPerTile) {
    const int64_t count = std::min(kKeysPerTile, keys.rows - first);
    prefetch_rows<T>(values, first, count);
    const T* tile = keys.row<T>(first);
    int64_t stride = keys.stride;
    if (count < kKeysPerTile) {
      auto* const padded = reinterpret_cast<T*>(group.last_keys);
      for (int64_t row = 0; row < kKeysPerTile; ++row) {
        hwy::CopyBytes(keys.row<T>(first + std::min(row, count - 1)), padded + row * keys.cols, keys.cols * sizeof(T));
      }
      tile = padded;
      stride = keys.cols;
    }
    each_head_tile(group.heads, [&](int64_t head, auto heads) HWY_ATTR {
      score_tile<T, heads()>(tile, stride, group.queries + head * group.head_dim, group.head_dim,
                             group.scores + head * kScoresPitch + column + first);
    });
  }
}

// Turns a head's raw scores in the `seen` columns into exp(score - running max), and shrinks what came before to match.
HWY_INLINE void fold_scores(const Attention& call, const HeadGroup& group, int64_t head, Span seen) {
  float* const scores = group.scores + head * kScoresPitch;
  const auto indices = hn::Iota(kFloats, 0);
  Vec max = splat(group.max[head]);
  for (int64_t first = 0; first < seen.end(); first += kLanes) {
    Vec raw = hn::LoadU(kFloats, scores + first);
    if (call.score_cap != 0) {
      raw = hn::Mul(tanh(hn::Mul(raw, splat(call.scale / call.score_cap))), splat(call.score_cap / call.scale));
    }
    const auto is_seen = hn::And(hn::Ge(indices, splat(static_cast<float>(seen.first - first))),
                                 hn::Lt(indices, splat(static_cast<float>(seen.end() - first))));
    const Vec score = hn::IfThenElse(is_seen, hn::Mul(raw, splat(call.scale)), hn::Neg(hn::Inf(kFloats)));
    hn::StoreU(score, kFloats, scores + first);
    max = hn::Max(max, score);
  }
  max = hn::MaxOfLanes(kFloats, max);
  for (int64_t first = 0; first < seen.end(); first += kLanes) {
    hn::StoreU(exp(hn::Sub(hn::LoadU(kFloats, scores + first), max)), kFloats, scores + first);
  }
  float sum = 0;
  for (int64_t key = 0; key < seen.end(); key += 2) sum += scores[key] + scores[key + 1];

  const Vec shrink = exp(hn::Sub(splat(group.max[head]), max));
  group.sum[head] = hn::GetLane(hn::MulAdd(splat(group.sum[head]), shrink, splat(sum)));
  group.max[head] = hn::GetLane(max);
  float* const result = group.results + head * group.head_dim;
  for (WholeVector at{0}; at.offset < group.head_dim; at.offset += kLanes) {
    at.store(hn::Mul(at.load(result), shrink), result);
  }
}

// Adds to kVectors vectors of the results, from `first` on. Fetches the same part of `next_keys` meanwhile.
template <typename T, int kHeads, int kVectors>
HWY_INLINE void add_value_tile(const Matrix& values, const Matrix& next_keys, int64_t first, const float* weights,
                               float* results) {
  Vec sums[kHeads][kVectors];
  HWY_UNROLL(3) for (int head = 0; head < kHeads; ++head) {
    HWY_UNROLL(4) for (int v = 0; v < kVectors; ++v) {
      sums[head][v] = WholeVector{first + v * kLanes}.load(results + head * values.cols);
    }
  }
  for (int64_t key = 0; key < values.rows; ++key) {
    if (key < next_keys.rows) prefetch_bytes(next_keys.row<T>(key) + first, kVectors * kLanes * sizeof(T));
    HWY_UNROLL(4) for (int v = 0; v < kVectors; ++v) {
      const Vec value = WholeVector{first + v * kLanes}.load(values.row<T>(key));
      HWY_UNROLL(3) for (int head = 0; head < kHeads; ++head) {
        sums[head][v] = hn::MulAdd(splat(weights[head * kScoresPitch + key]), value, sums[head][v]);
      }
    }
  }
  HWY_UNROLL(3) for (int head = 0; head < kHeads; ++head) {
    HWY_UNROLL(4) for (int v = 0; v < kVectors; ++v) {
      WholeVector{first + v * kLanes}.store(sums[head][v], results + head * values.cols);
    }
  }
}

// Adds `values`, weighted by the scores from `column` on.
template <typename T>
HWY_NOINLINE HWY_FLATTEN void add_values(const HeadGroup& group, Matrix values, Matrix next_keys, int64_t column) {
  each_head_tile(group.heads, [&](int64_t head, auto heads) HWY_ATTR {
    const float* const weights = group.scores + head * kScoresPitch + column;
    float* const results = group.results + head * group.head_dim;
    int64_t first = 0;
    for (; first + kValueVectors * kLanes <= values.cols; first += kValueVectors * kLanes) {
      add_value_tile<T, heads(), kValueVectors>(values, next_keys, first, weights, results);
    }
    for (; first < values.cols; first += kLanes) {
      add_value_tile<T, heads(), 1>(values, next_keys, first, weights, results);
    }
  });
}

template <typename T>
void attend(const Attention& call, const Segment& segment, int64_t key_head, const HeadGroup& group) {
  const int64_t width = group.heads * group.head_dim;
  const T* const queries = call.query.row<T>(segment.first_query) + key_head * width;
  each_vector(width, [&](auto at) HWY_ATTR { at.store(at.load(queries), group.queries); });
  std::fill_n(group.results, width, 0.0F);
  std::fill_n(group.max, group.heads, std::numeric_limits<float>::lowest());
  std::fill_n(group.sum, group.heads, 0.0F);

  // The positions from `first` on that lie in adjacent rows, up to `end` at the most.
  const auto run_of = [&](const Matrix& cache, int64_t first, int64_t end) {
    const bool is_shared = first < segment.shared_keys;
    const int64_t count = std::min(end, is_shared ? segment.shared_keys : segment.keys) - first;
    return cache.row_range((is_shared ? segment.first_shared_key : segment.first_key) + first, count)
        .col_range(key_head * group.head_dim, group.head_dim);
  };
  const int64_t first_seen = call.window == 0 ? 0 : std::max<int64_t>(segment.keys - call.window, 0);
  const Matrix first_keys = run_of(call.key, first_seen, first_seen + kAttentionBlock);
  prefetch_rows<T>(first_keys, 0, first_keys.rows);
  for (int64_t block = first_seen / kAttentionBlock * kAttentionBlock; block < segment.keys; block += kAttentionBlock) {
    const int64_t begin = std::max(block, first_seen);
    const int64_t end = std::min(block + kAttentionBlock, segment.keys);
    for (int64_t first = begin; first < end;) {
      const Matrix keys = run_of(call.key, first, end);
      score_keys<T>(group, keys, run_of(call.value, first, end), first - block);
      first += keys.rows;
    }
    for (int64_t head = 0; head < group.heads; ++head) fold_scores(call, group, head, {begin - block, end - begin});
    for (int64_t first = begin; first < end;) {
      const Matrix values = run_of(call.value, first, end);
      const Matrix next_keys = run_of(call.key, std::min(first + kAttentionBlock, segment.keys), segment.keys);
      add_values<T>(group, values, next_keys, first - block);
      first += values.rows;
    }
  }

  for (int64_t own = 0, head = key_head * group.heads; own < group.heads; ++own, ++head) {
    const float* const result = group.results + own * group.head_dim;
    T* const out = call.out.row<T>(segment.first_query) + head * group.head_dim;
    const Vec share = splat(1 / group.sum[own]);
    each_vector(group.head_dim, [&](auto at) HWY_ATTR { at.store(hn::Mul(at.load(result), share), out); });
    call.log_sum_exp.row<float>(segment.first_query)[head] = group.max[own] + std::log(group.sum[own]);
  }
}

void attend_all(const Attention& call, Scratch& per_thread) {
  const int64_t key_heads = call.key.cols / call.head_dim;
  const int64_t heads = call.query.cols / call.key.cols;
  const int64_t floats = HeadGroup::floats(heads, call.head_dim);
  float* const scratch = per_thread.get<float>(thread_count() * floats);
  parallel_tasks(std::ssize(call.segments) * key_heads, [&](int64_t task) HWY_ATTR {
    const Segment& segment = call.segments[task / key_heads];
    if (!goes_on_by_one(call, segment)) return;
    const HeadGroup group(heads, call.head_dim, scratch + thread_index() * floats);
    with_activation_type(call.query.type,
                         [&]<typename T>(T) HWY_ATTR { attend<T>(call, segment, task % key_heads, group); });
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(attend_all);

void attend_to_cache(const Attention& call, Scratch& per_thread) { HWY_DYNAMIC_DISPATCH(attend_all)(call, per_thread); }

}  // namespace shardtune::ops::tuned
#endif
