#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "ops/codes.h"
#include "ops/exact_sum.h"
#include "ops/experts.h"
#include "ops/memory.h"
#include "ops/operands.h"
#include "ops/queue.h"
#include "ops/recurrence.h"
#include "ops/sampling.h"

// The kernels: all the arithmetic of training, in a portable form (ATen), a tuned one for CPUs, and one for GPUs.
namespace shardtune::ops {

// A block in scaled fp8, as 32-bit words: its E4M3 codes, and then the fp32 power of two that they are multiplied by.
constexpr int64_t kFp8BlockWords = kBlockElements / 4 + 1;

// scale * a b, for the columns of a larger matmul from `first_column` on.
struct ThinMatmul {
  Matrix a;
  Operand b;
  int64_t first_column = 0;
  float scale = 1;

  Matrix part_of(const Matrix& out) const { return out.col_range(first_column, b.cols()); }
};

// out = in weight + the additions, with types as in `matmul`.
struct WeightMatmul {
  Matrix in;
  Operand weight;
  Matrix out;
  Write write = Write::kOverwrite;
  bool int8 = false;  // Rounds `in` and `weight` as ops/int8.h says. `in` and `out` must be fp32.
  std::span<const ThinMatmul> additions;
  // In generation, where rows are mostly few. This may choose the order of the sums. The number of rows may not, since
  // a sample's rounding would then depend on the layout.
  bool is_decoding = false;
  Matrix panels;  // A hint, which changes no bit: the weight as `pack_bf16_weight` left it.
};

// A matrix of whole blocks in a code.
struct CodedWeight {
  explicit operator bool() const { return static_cast<bool>(words); }

  Matrix words;  // [blocks, block_words(code)]
  Code code = Code::kNf4;
};

// Whether the kernels for few rows can multiply straight from the codes: each output's are whole groups of NF4.
inline bool can_read_nf4(const WeightMatmul& call, const CodedWeight& weight) {
  return weight.code == Code::kNf4 && call.weight.transposed && call.in.cols % group_of(Code::kNf4) == 0 &&
         call.in.type == call.weight.matrix.type && !call.int8;
}

// Up to this many rows, a matmul is faster straight from NF4 codes than after they are decoded.
constexpr int64_t kMostRowsOnCodes = 64;

// The first factors of adapters that read one input, each through a dropout of its own:
//   low_rank[m] = dropout[m](in) a[m]^T.
struct DroppedMatmul {
  int64_t modules() const { return std::ssize(sites); }
  int64_t rank() const { return a.rows / modules(); }

  Matrix in;        // [tokens, inputs]. Backward reads it only for the gradient of `a`.
  Matrix a;         // [modules * rank, inputs]
  Matrix low_rank;  // [tokens, modules * rank]. Backward reads its gradient here.
  Matrix keys;      // These two make each module's Draw.
  std::span<const uint32_t> sites;
  float rate = 0;
  Matrix room;  // Contiguous scratch memory for [tokens, inputs] or more, in the type of `low_rank`.
};

// A norm in place, over each part of a row that is as wide as `weight`.
struct HeadsNorm {
  Matrix heads;  // [tokens, heads * width]. Backward turns the output's gradient here into the input's.
  Matrix weight;
  Matrix bias;  // With one it is LayerNorm, and without one RMSNorm.
  float eps = 0;
  // These are contiguous, fp32 and shaped as `heads`.
  Matrix before;  // The input. Forward writes it for backward.
  Matrix room;
  Matrix backward_room;
};

// Heads lie side by side in a row. Query head h uses key and value head h / (query heads / key heads).
struct Attention {
  Matrix query;
  Matrix key;
  Matrix value;
  Matrix out;
  Matrix log_sum_exp;  // [queries, query heads] in fp32. Forward writes it for backward.
  std::span<const Segment> segments;
  int64_t head_dim = 0;
  float scale = 0;
  int64_t window = 0;   // Unless 0, a query sees only this many keys, the last of which is its own.
  float score_cap = 0;  // Unless 0, a scaled score x becomes cap tanh(x / cap).
  float dropout = 0;    // Of the probabilities. A query draws in the column (key's position) * heads + head.
  Draw draw;
};

struct AttentionGradients {
  Matrix out;
  Matrix query;
  Matrix key;
  Matrix value;
};

// out = kind(gate) * value, all of one type and shape. Without `value`, that is 1.
enum class Gate : uint8_t { kSilu, kTanhGelu, kSigmoid, kIdentity, kSquaredRelu };
struct Gating {
  // With gate and value side by side in a row, or only the gate if the row is no wider than `width`.
  static Gating of_halves(const Matrix& both, int64_t width) {
    return {both.col_range(0, width), both.cols > width ? both.col_range(width, width) : Matrix()};
  }

  Matrix gate;
  Matrix value;
};

// The columns of a softmax's running state, which has one fp32 row per token.
enum SoftmaxState : uint8_t {
  kMaxLogit,     // Over the tiles so far. Starts at -infinity.
  kOthersSum,    // Of exp(logit - max) over all but the target. Starts at 0.
  kTargetLogit,  // Set by the tile that holds the target.
  kSoftmaxStateSize,
};

// What turns a finished softmax's `others` into the gradient of the sum of -weights * log-probabilities. All have an
// fp32 row for each token.
struct SoftmaxScales {
  Matrix state;
  Matrix weights;
  Matrix max_then;   // If given, the max that `others` were taken against. Otherwise it is the final one.
  Matrix of_others;  // Receives what `others` are multiplied by,
  Matrix of_target;  // and, if wanted, the gradient of the target's logit,
  float cap = 0;     // through `soft_cap` unless this is 0.
};

// In ops/divergence.h.
struct DivergenceTile;
struct DivergenceSweep;
struct DivergenceResult;

// Vectors of one length, all fp32 but `rounded`.
struct AdamWTile {
  Matrix weight;
  Matrix grad;
  Matrix mean;
  Matrix mean_square;
  Matrix rounded;  // If wanted, receives the new weight in its own type.
};

struct AdamWStep {
  float grad_scale = 1;  // For clipping.
  float decay = 1;       // 1 - rate * weight decay.
  float one_minus_beta1 = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float step_size = 0;        // rate / (1 - beta1^step).
  float root_correction = 1;  // 1 / sqrt(1 - beta2^step).
  float eps = 0;
  float l2 = 0;  // Adam's form of weight decay: this much of the weight is added to the gradient.
};

// As AdamWTile. Without momentum, `velocity` is absent.
struct SgdTile {
  Matrix weight;
  Matrix grad;
  Matrix velocity;
  Matrix rounded;
};

struct SgdStep {
  float grad_scale = 1;
  float l2 = 0;
  float momentum = 0;
  bool nesterov = false;
  float rate = 0;
};

// All the arithmetic of training. Activations are fp32 or bf16, and weights may also be fp16; inside a kernel every
// sum is fp32. Matrices may have no rows. One thread at a time calls an instance, which threads its own work.
// A kernel's matrices all lie on the device, but for `copy`; and the optimizer's may all lie on the host instead.
class Kernels : public Queue {
 public:
  // Kernels of the same kind with a queue of their own, for another thread to call.
  virtual std::unique_ptr<Kernels> another() const = 0;

  // The portable kernels on this queue. A new kernel needs only its form there: it is declared here with a body that
  // calls that one, as `layer_norm` is, and any other form overrides it once a profile shows that to matter.
  virtual Kernels& portable() = 0;

  void start_copy(Matrix in, Matrix out) override { copy(in, out); }

  virtual void zero(Matrix out) = 0;

  // Converts between types and moves between places. It is done with host memory when it returns, and so waits for the
  // device if `out` is on the host and `in` is not.
  virtual void copy(Matrix in, Matrix out, Write write = Write::kOverwrite) = 0;

  // From [rows, columns] to [columns, rows], in any type.
  virtual void transpose(Matrix in, Matrix out) { portable().transpose(in, out); }

  // Copies `width` elements of each of `heads`. Heads that share their part of `out` are summed there, in fp32.
  virtual void copy_heads(const HeadParts& in, const HeadParts& out, int64_t heads, int64_t width) {
    portable().copy_heads(in, out, heads, width);
  }

  // out = scale * (the vectors' sum, taken in order in fp32). `out` may be one of them.
  virtual void sum(std::span<const Matrix> vectors, float scale, Matrix out, Write write) = 0;

  // Between bf16 [blocks, kBlockElements] and words [blocks, kFp8BlockWords]. Decoding is exact.
  virtual void encode_fp8(Matrix blocks, Matrix packed) = 0;
  virtual void decode_fp8(Matrix packed, Matrix blocks) = 0;

  // Between [blocks, kBlockElements], fp32 when read, and words [blocks, block_words(code)]. The codes of published
  // weights are only read.
  virtual void quantise(Code code, Matrix blocks, Matrix packed) = 0;
  virtual void dequantise(Code code, Matrix packed, Matrix blocks) = 0;

  // out = scales * in, with fp32 `scales` [rows, 1] or [1, columns]. `out` may be `in`.
  virtual void scale_rows(Matrix in, Matrix scales, Matrix out, Write write = Write::kOverwrite) = 0;
  virtual void scale_columns(Matrix in, Matrix scales, Matrix out, Write write = Write::kOverwrite) = 0;

  // The length of each row of an fp32 matrix, as fp32 [rows, 1].
  virtual void row_norms(Matrix in, Matrix out) = 0;

  // The sum of a * b along each row, as fp32 [rows, 1].
  virtual void row_dots(Matrix a, Matrix b, Matrix out) { portable().row_dots(a, b, out); }

  // The sum of a * b down each column, as fp32 [1, columns].
  virtual void column_dots(Matrix a, Matrix b, Matrix out, Write write) = 0;

  // out = a / b, element by element, for vectors. `out` is fp32.
  virtual void divide(Matrix a, Matrix b, Matrix out, Write write) = 0;

  // out = in / (1 - rate) where the draw is at least `rate`, and 0 elsewhere. Its own backward pass. `out` may be `in`.
  virtual void dropout(Matrix in, const Draw& draw, float rate, Matrix out, Write write) = 0;

  // Adds scales * (2 draw - 1) to an fp32 matrix, with `scales` [rows, 1].
  virtual void add_noise(const Draw& draw, Matrix scales, Matrix out) = 0;

  // x becomes cap tanh(x / cap), in fp32. Backward multiplies `grad` by the slope, given what forward left.
  virtual void soft_cap(Matrix values, float cap) = 0;
  virtual void soft_cap_backward(Matrix capped, float cap, Matrix grad) = 0;

  // `table` holds the rows from `first_id` on, and `ids` is [tokens, 1]. Tokens with other ids are left alone.
  virtual void gather_rows(Matrix table, int64_t first_id, Matrix ids, Matrix out) = 0;
  virtual void scatter_add_rows(Matrix in, Matrix ids, int64_t first_id, Matrix table) = 0;

  // out = scale * a b, computed in a's type. `b` may have another, and `out` has a's or is fp32.
  virtual void matmul(Operand a, Operand b, Matrix out, Write write = Write::kOverwrite, float scale = 1) = 0;
  virtual void multiply_by_weight(const WeightMatmul& call) = 0;

  // The same with the values that `dequantise` would give. `call.weight` is contiguous room for those, which a kernel
  // that reads the codes themselves leaves alone.
  virtual void multiply_by_codes(const WeightMatmul& call, const CodedWeight& weight);

  // Rounds a weight once, as an int8 matmul does each time, into `words` of the shape that ops/int8.h gives. Only
  // kernels of the same kind can read those: the second is that matmul, and reads nothing of `call.weight`.
  virtual void round_to_int8(Operand weight, Matrix words) { portable().round_to_int8(weight, words); }
  virtual void multiply_by_int8(const WeightMatmul& call, Matrix words) { portable().multiply_by_int8(call, words); }

  // Backward writes `grad_a` and adds to `grad_in`, each if it is wanted.
  virtual void dropped_matmul(const DroppedMatmul& call);
  virtual void dropped_matmul_backward(const DroppedMatmul& call, Matrix grad_a, Write write, Matrix grad_in);

  // The second writes scale * a^T b, over each group's rows, to that group's matrix in the fp32 stack `out`.
  virtual void grouped_matmul(const GroupedMatmul& call) { portable().grouped_matmul(call); }
  virtual void grouped_outer_product(RowGroups groups, Matrix a, Matrix b, Matrix out, Write write, float scale) {
    portable().grouped_outer_product(groups, a, b, out, write, scale);
  }

  // Chooses each token's experts. Whatever the logits are, it chooses k different ones.
  virtual void route(const Routing& call) { portable().route(call); }
  virtual void route_backward(const Routing& call, const RoutingGradients& grads) {
    portable().route_backward(call, grads);
  }

  // `in` and all gradients are fp32. Backward adds to `grad_in` and, if it is wanted, to `grad_weight`.
  virtual void rms_norm(Matrix in, Matrix weight, float eps, Matrix out) = 0;
  virtual void rms_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                                 Matrix grad_weight) = 0;

  // Likewise, with the mean taken away first and a bias added last. Both parameters' gradients are wanted, or neither.
  virtual void layer_norm(Matrix in, Matrix weight, Matrix bias, float eps, Matrix out) {
    portable().layer_norm(in, weight, bias, eps, out);
  }
  virtual void layer_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                                   Matrix grad_weight, Matrix grad_bias) {
    portable().layer_norm_backward(in, weight, eps, grad_out, grad_in, grad_weight, grad_bias);
  }

  // Backward adds to the parameters' gradients, if they are wanted.
  virtual void norm_heads(const HeadsNorm& call);
  virtual void norm_heads_backward(const HeadsNorm& call, Matrix grad_weight, Matrix grad_bias);

  // Rotates the start of each head of `heads` in place. A row of `angles` holds the token's n cosines and then its n
  // sines, and element j is paired with j + n. A `head_dim` of 0 means 2 n. The backward pass is the inverse rotation.
  virtual void rope(Matrix heads, Matrix angles, bool inverse, int64_t head_dim = 0) = 0;

  // `out` may be the value, and the value's gradient may be `grad_out`.
  virtual void gate(const Gating& in, Matrix out, Gate kind) = 0;
  virtual void gate_backward(const Gating& in, Matrix grad_out, const Gating& grads, Gate kind) = 0;

  // From [rows, 2 n] to [rows, n].
  virtual void clamped_gate(Matrix pairs, Matrix out, ClampedGate kind) { portable().clamped_gate(pairs, out, kind); }
  virtual void clamped_gate_backward(Matrix pairs, Matrix grad_out, Matrix grad_pairs, ClampedGate kind) {
    portable().clamped_gate_backward(pairs, grad_out, grad_pairs, kind);
  }

  // Copies the rows of each segment's queries, which lie end to end, to the rows of its last keys in `cache`.
  virtual void append_to_cache(Matrix rows, std::span<const Segment> segments, Matrix cache);

  // Causal, in blocks: memory is linear in the length. Backward takes no cache: each key is some query's.
  virtual void attention(const Attention& call) = 0;
  virtual void attention_backward(const Attention& call, const AttentionGradients& grads) = 0;

  // Follows `attention`, and changes its results into those with one more key for each head, whose score is in `sinks`
  // [1, heads] and whose value is 0. `attention_backward` is then right as it is. The second adds to `grad_sinks`.
  virtual void attention_sinks(const Attention& call, Matrix sinks) { portable().attention_sinks(call, sinks); }
  virtual void attention_sinks_backward(const Attention& call, Matrix sinks, Matrix grad_out, Matrix grad_sinks) {
    portable().attention_sinks_backward(call, sinks, grad_out, grad_sinks);
  }

  virtual void convolution(const Convolution& call) { portable().convolution(call); }
  virtual void convolution_backward(const Convolution& call, const ConvolutionGradients& grads) {
    portable().convolution_backward(call, grads);
  }

  // In chunks of tokens, with memory linear in the length.
  virtual void recurrence(const Recurrence& call) { portable().recurrence(call); }
  virtual void recurrence_backward(const Recurrence& call, const RecurrenceGradients& grads) {
    portable().recurrence_backward(call, grads);
  }

  // Folds the fp32 `logits` of the ids from `first_id` on into `state`. If wanted, `others` receives
  // exp(logit - new max) with zero at the target, and `running`, a sum weighted by earlier tiles' `others`, is
  // rescaled to the new max.
  virtual void softmax_tile(Matrix logits, int64_t first_id, Matrix targets, Matrix state, Matrix others,
                            Matrix running) = 0;

  // The targets' log-probabilities [tokens, 1], once every tile is in `state`.
  virtual void softmax_log_probs(Matrix state, Matrix out) = 0;
  virtual void softmax_scales(const SoftmaxScales& call) = 0;

  // The first folds a tile into its state, and the second reads a finished one. The third then gives the gradient of
  // each token's loss by the student's logits, [tokens, ids], from the scales that the second wrote.
  virtual void divergence_tile(const DivergenceTile& tile, const DivergenceSweep& sweep) = 0;
  virtual void divergence_result(const DivergenceResult& call) = 0;
  virtual void divergence_gradient(const DivergenceTile& tile, Matrix scales, Matrix out) = 0;

  // Chooses a token from each row of fp32 `logits`, and writes fp32 `out` [rows, kSampledSize].
  virtual void sample_tokens(Matrix logits, std::span<const RowSampling> rows, Matrix out) {
    portable().sample_tokens(logits, rows, out);
  }

  // Adds the squares of an fp32 vector of whole blocks to `sum`, which must be left alone until `finish`.
  virtual void sum_squares(Matrix values, ExactSum& sum) = 0;

  // May leave rubbish in the gradient.
  virtual void adamw(const AdamWTile& tile, const AdamWStep& step) = 0;
  virtual void sgd(const SgdTile& tile, const SgdStep& step) = 0;
};

// Written in ATen. The reference for the tuned kernels.
std::unique_ptr<Kernels> make_portable_kernels();

// oneDNN's matmuls and Highway's vectors.
std::unique_ptr<Kernels> make_tuned_kernels();

// The same kernels, with each call timed for base/profile.h.
std::unique_ptr<Kernels> profiled(std::unique_ptr<Kernels> kernels);

// The threads that every kernel uses from now on.
void set_threads(int count);

// Keeps the kernels that this thread calls on this thread, so that work in the background starts no second team.
void run_kernels_on_this_thread_only();

// oneDNN and ATen split their sums by their number of threads. After this each of their calls has one, so that the
// threads of the tuned kernels, which stay as they are, change no bit of any result. There is no way back.
void run_libraries_on_one_thread();

}  // namespace shardtune::ops
