#include "ops/tuned/attention_trees.h"
#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/attention_backward.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/block_matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

// Per query of a block. Padding queries have zeros here and a zero gradient, and so add nothing to any key.
struct QueryTerms {
  HWY_ALIGN float log_sum_exp[kAttentionBlock];
  HWY_ALIGN float expected[kAttentionBlock];  // dO . O, which is the mean of dP under P.
};

// Blocks of [keys, queries].
struct ScoreBlocks {
  float* scores;      // In: raw scores.
  float* grad_probs;  // In: dP. Out: dS, in pairs of keys.
  float* probs;       // Out: P, as rows of T.
  float* grads;       // Out: dS, as rows of T.
};

// P = exp(scale * scores - log_sum_exp), and dS = scale * P (dP - expected).
template <typename T>
HWY_INLINE void differentiate_scores(const ScoreBlocks& blocks, int64_t keys, int64_t queries, int64_t lead,
                                     float scale, const QueryTerms& terms) {
  for (int64_t query = 0; query < queries; query += kLanes) {
    const Vec log_sum_exp = hn::Load(kFloats, terms.log_sum_exp + query);
    const Vec expected = hn::Load(kFloats, terms.expected + query);
    const auto differentiate = [&](int64_t key) HWY_ATTR {
      const WholeVector at{key * kAttentionBlock + query};
      const Vec prob =
          exp(hide_future(hn::MulSub(at.load(blocks.scores), splat(scale), log_sum_exp), lead + key - query));
      const Vec grad = hn::Mul(hn::Mul(prob, splat(scale)), hn::Sub(at.load(blocks.grad_probs), expected));
      at.store(prob, reinterpret_cast<T*>(blocks.probs));
      if constexpr (kPerWord<T> > 1) at.store(grad, reinterpret_cast<T*>(blocks.grads));
      return grad;
    };
    for (int64_t key = 0; key < keys; key += 2) {
      const Vec even = differentiate(key);
      const Vec odd = differentiate(key + 1);
      store_row_pair<T>(even, odd, key, {blocks.grad_probs + query, kAttentionBlock});
    }
  }
}

template <typename T>
HWY_INLINE QueryTerms query_terms(const Attention& call, const HeadTask& task, const Matrix& grad_out,
                                  int64_t first_row) {
  QueryTerms terms{};
  const Matrix out = task.queries_of(call.out, first_row, grad_out.rows);
  for (int64_t row = 0; row < out.rows; ++row) {
    Vec dot = splat(0);
    each_vector(out.cols, [&](auto at) HWY_ATTR {
      dot = hn::MulAdd(at.load(out.row<T>(row)), at.load(grad_out.row<T>(row)), dot);
    });
    terms.expected[row] = hn::ReduceSum(kFloats, dot);
    terms.log_sum_exp[row] = call.log_sum_exp.row<float>(first_row + row)[task.head];
  }
  return terms;
}

// The first five have a row for each of a tree's packed keys.
struct BackwardMemory {
  float* grad_keys;  // The head's share of these two gradients, in fp32.
  float* grad_values;
  float* keys;
  float* values;
  float* key_pairs;
  float* grad_query;
  ScoreBlocks blocks;
  float* operands;  // Four more matrices as large as `grad_query`.
};

// Writes the block's query gradient, and starts or adds to the shares of the keys that it sees.
template <typename T>
void attend_block_backward(const Attention& call, const AttentionGradients& grads, const HeadTask& task,
                           const QueryBlock& own, const BackwardMemory& memory) {
  const int64_t width = padded_width(call.head_dim);
  const int64_t row_words = width / kPerWord<T>;
  const int64_t columns = round_up(own.count, kColumnGroup);
  const int64_t rows = round_up(own.count, kRowGroup);
  const ScoreBlocks& blocks = memory.blocks;
  const Matrix query = task.queries_of(call.query, own.row, own.count);
  const Matrix grad_out = task.queries_of(grads.out, own.row, own.count);
  float* operands = memory.operands;
  const auto query_columns = pack_columns<T>(query, columns, take(operands, kAttentionBlock * width));
  const auto grad_out_columns = pack_columns<T>(grad_out, columns, take(operands, kAttentionBlock * width));
  const auto query_pairs = pack_row_pairs<T>(query, rows, take(operands, kAttentionBlock * width));
  const auto grad_out_pairs = pack_row_pairs<T>(grad_out, rows, take(operands, kAttentionBlock * width));
  const QueryTerms terms = query_terms<T>(call, task, grad_out, own.row);

  Write query_write = Write::kOverwrite;
  for (const KeyBlock& keys : own.keys) {
    const int64_t depth = keys.depth_for(call, own.position, own.position + own.count);
    if (depth == 0) continue;
    const int64_t lead = keys.position - own.position;
    const auto masked = [&](Diagonal diagonal) { return lead == 0 ? diagonal : Diagonal::kNo; };
    const int64_t key_words = keys.row * row_words;
    block_matmul<T>({memory.keys + key_words, row_words, 1}, query_columns, {blocks.scores, kAttentionBlock}, depth,
                    columns, width, Write::kOverwrite, masked(Diagonal::kKeysByQueries));
    block_matmul<T>({memory.values + key_words, row_words, 1}, grad_out_columns, {blocks.grad_probs, kAttentionBlock},
                    depth, columns, width, Write::kOverwrite, masked(Diagonal::kKeysByQueries));
    limit_scores(call, blocks.scores, depth, columns, lead, [&](WholeVector at, int64_t column, Vec slope) HWY_ATTR {
      // The cap's slope multiplies dP - expected.
      const Vec expected = hn::Load(kFloats, terms.expected + column);
      at.store(hn::MulAdd(hn::Sub(at.load(blocks.grad_probs), expected), slope, expected), blocks.grad_probs);
    });
    hide_padding(keys, depth, blocks.scores);
    differentiate_scores<T>(blocks, depth, columns, lead, call.scale, terms);

    // No earlier query sees the keys on the diagonal.
    const Write write = lead == 0 ? Write::kOverwrite : Write::kAdd;
    constexpr int64_t kRowWords = kAttentionBlock / kPerWord<T>;
    block_matmul<T>({blocks.probs, kRowWords, 1}, grad_out_pairs, {memory.grad_values + keys.row * width, width}, depth,
                    width, rows, write, masked(Diagonal::kKeysOverQueries));
    block_matmul<T>({blocks.grads, kRowWords, 1}, query_pairs, {memory.grad_keys + keys.row * width, width}, depth,
                    width, rows, write, masked(Diagonal::kKeysOverQueries));
    block_matmul<T>({blocks.grad_probs, 1, kAttentionBlock}, {memory.key_pairs + key_words, width},
                    {memory.grad_query, width}, rows, width, depth, std::exchange(query_write, Write::kAdd),
                    masked(Diagonal::kQueriesOverKeys));
  }

  const Matrix result = task.queries_of(grads.query, own.row, own.count);
  for (int64_t row = 0; row < own.count; ++row) {
    each_vector(call.head_dim,
                [&](auto at) HWY_ATTR { at.store(at.load(memory.grad_query + row * width), result.row<T>(row)); });
  }
}

// Writes the head's query gradient, and its share of the key and value gradients as padded fp32 rows.
template <typename T>
void attend_backward(const Attention& call, const AttentionGradients& grads, const HeadTask& task,
                     const ScratchPlan& plan, float* scratch, float* grad_keys, float* grad_values) {
  BackwardMemory memory{grad_keys,
                        grad_values,
                        take(scratch, plan.key_floats),
                        take(scratch, plan.key_floats),
                        take(scratch, plan.key_floats),
                        take(scratch, plan.query_floats),
                        {take(scratch, kBlockScores), take(scratch, kBlockScores), take(scratch, kBlockScores),
                         take(scratch, kBlockScores)},
                        scratch};
  // In fp32 a word is a value, so both layouts of dS are one, and P can replace the scores.
  ScoreBlocks& blocks = memory.blocks;
  if (kPerWord<T> == 1) blocks = {blocks.scores, blocks.grad_probs, blocks.scores, blocks.grad_probs};

  for (int64_t index = task.tree.root; index < task.tree.end; ++index) {
    const Segment& segment = call.segments[index];
    const int64_t padded_keys = round_up(segment.queries, kRowGroup);
    const int64_t first_word = task.packed.row_in(task.tree, index) * padded_width(call.head_dim) / kPerWord<T>;
    pack_rows<T>(task.keys_of(call.key, segment), padded_keys, memory.keys + first_word);
    pack_rows<T>(task.keys_of(call.value, segment), padded_keys, memory.values + first_word);
    pack_row_pairs<T>(task.keys_of(call.key, segment), padded_keys, memory.key_pairs + first_word);
    for (int64_t first = 0; first < segment.queries; first += kAttentionBlock)
      attend_block_backward<T>(call, grads, task, {call, task.packed, index, first}, memory);
  }
}

void attend_head_backward(const Attention& call, const AttentionGradients& grads, const HeadTask& task,
                          const ScratchPlan& plan, float* scratch, float* grad_keys, float* grad_values) {
  with_activation_type(call.query.type, [&]<typename T>(T) HWY_ATTR {
    attend_backward<T>(call, grads, task, plan, scratch, grad_keys, grad_values);
  });
}

// out = the sum of `heads` shares that lie `distance` floats apart, in order.
void sum_shares(const float* shares, int64_t heads, int64_t distance, const Matrix& out) {
  with_activation_type(out.type, [&]<typename T>(T) HWY_ATTR {
    for (int64_t row = 0; row < out.rows; ++row) {
      const float* share = shares + row * padded_width(out.cols);
      each_vector(out.cols, [&](auto at) HWY_ATTR {
        Vec sum = at.load(share);
        for (int64_t head = 1; head < heads; ++head) sum = hn::Add(sum, at.load(share + head * distance));
        at.store(sum, out.row<T>(row));
      });
    }
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(attend_head_backward);
HWY_EXPORT(sum_shares);

void TunedKernels::attention_backward(const Attention& call, const AttentionGradients& grads) {
  if (call.dropout > 0) return portable().attention_backward(call, grads);
  for (const Segment& segment : call.segments) expect(segment.queries == own_keys(segment), "no cached keys");
  const PackedTrees packed(call.segments);
  const ScratchPlan plan(call, packed, /*per_key=*/3, /*per_query=*/5, /*scores=*/4);
  float* const scratch = per_thread_.get<float>(thread_count() * plan.floats);

  // Each query head keeps its share of the key and value gradients apart, so that heads can run on any thread and
  // still be summed in a fixed order.
  const int64_t heads = call.log_sum_exp.cols;
  const int64_t width = padded_width(call.head_dim);
  const int64_t head_floats = packed.first_rows.back() * width;
  float* const key_shares = partial_sums_.get<float>(2 * heads * head_floats);
  float* const value_shares = key_shares + heads * head_floats;
  const auto share_of = [&](const HeadTask& task, int64_t segment) {
    return task.head * head_floats + packed.first_rows[segment] * width;
  };

  parallel_tasks(HeadTask::count(call, packed), [&](int64_t index) {
    const HeadTask task(call, packed, index);
    const int64_t share = share_of(task, task.tree.root);
    HWY_DYNAMIC_DISPATCH(attend_head_backward)(call, grads, task, plan, scratch + thread_index() * plan.floats,
                                               key_shares + share, value_shares + share);
  });
  const int64_t group = call.query.cols / call.key.cols;
  parallel_tasks(HeadTask::count(call, packed) / group, [&](int64_t index) {
    const HeadTask task(call, packed, index * group);
    for (int64_t segment = task.tree.root; segment < task.tree.end; ++segment) {
      const int64_t share = share_of(task, segment);
      const Segment& own = call.segments[segment];
      HWY_DYNAMIC_DISPATCH(sum_shares)(key_shares + share, group, head_floats, task.keys_of(grads.key, own));
      HWY_DYNAMIC_DISPATCH(sum_shares)(value_shares + share, group, head_floats, task.keys_of(grads.value, own));
    }
  });
}

}  // namespace shardtune::ops::tuned
#endif
