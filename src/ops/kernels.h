#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "ops/exact_sum.h"
#include "ops/matrix.h"
#include "ops/memory.h"

namespace shardtune::ops {

// Shards and tiles are cut at multiples of this many elements from a tensor's start, so that whatever is computed by
// the block does not depend on the layout.
constexpr int64_t kBlockElements = 256;

// A block in scaled fp8, as 32-bit words: its E4M3 codes, and then the fp32 power of two that they are multiplied by.
constexpr int64_t kFp8BlockWords = kBlockElements / 4 + 1;

enum class Write : uint8_t { kOverwrite, kAdd };

// A factor of a product.
struct Operand {
  Operand(const Matrix& source, bool is_transposed = false) : matrix(source), transposed(is_transposed) {}
  int64_t rows() const { return transposed ? matrix.cols : matrix.rows; }
  int64_t cols() const { return transposed ? matrix.rows : matrix.cols; }

  Matrix matrix;
  bool transposed;
};
inline Operand transposed(const Matrix& matrix) { return {matrix, true}; }

// scale * a b, for the columns of a larger product from `first_column` on.
struct ThinProduct {
  Matrix a;
  Operand b;
  int64_t first_column = 0;
  float scale = 1;

  Matrix part_of(const Matrix& out) const { return out.col_range(first_column, b.cols()); }
};

// out = in weight + the additions, with types as in `matmul`.
struct WeightProduct {
  Matrix in;
  Operand weight;
  Matrix out;
  Write write = Write::kOverwrite;
  bool int8 = false;  // Rounds `in` and `weight` as ops/int8.h says. `in` and `out` must be fp32.
  std::span<const ThinProduct> additions;
};

// One sequence. Its queries are its last `queries` positions, and each sees the keys up to its own.
struct Segment {
  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t first_key = 0;
  int64_t keys = 0;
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
};

struct AttentionGradients {
  Matrix out;
  Matrix query;
  Matrix key;
  Matrix value;
};

// The columns of a softmax's running state, which has one fp32 row per token.
enum SoftmaxState : uint8_t {
  kMaxLogit,     // Over the tiles so far. Starts at -infinity.
  kOthersSum,    // Of exp(logit - max) over all but the target. Starts at 0.
  kTargetLogit,  // Set by the tile that holds the target.
  kSoftmaxStateSize,
};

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
};

// All the arithmetic of training. Activations are fp32 or bf16, and weights may also be fp16; inside a kernel every
// sum is fp32. Matrices may have no rows. One thread at a time calls an instance, which threads its own work.
class Kernels {
 public:
  virtual ~Kernels() = default;

  // Kernels of the same kind, for another thread to call.
  virtual std::unique_ptr<Kernels> another() const = 0;

  // Zeroed memory on the device.
  virtual Allocation allocate(int64_t bytes) = 0;

  virtual void zero(Matrix out) = 0;

  // Converts between types and moves between places.
  virtual void copy(Matrix in, Matrix out, Write write = Write::kOverwrite) = 0;

  // out = scale * (the vectors' sum, taken in order in fp32). `out` may be one of them.
  virtual void sum(std::span<const Matrix> vectors, float scale, Matrix out, Write write) = 0;

  // Between bf16 [blocks, kBlockElements] and words [blocks, kFp8BlockWords]. Decoding is exact.
  virtual void encode_fp8(Matrix blocks, Matrix packed) = 0;
  virtual void decode_fp8(Matrix packed, Matrix blocks) = 0;

  // out[i] = scales[i] * in[i], with `scales` [rows, 1].
  virtual void scale_rows(Matrix in, Matrix scales, Matrix out, Write write = Write::kOverwrite) = 0;

  // `table` holds the rows from `first_id` on, and `ids` is [tokens, 1]. Tokens with other ids are left alone.
  virtual void gather_rows(Matrix table, int64_t first_id, Matrix ids, Matrix out) = 0;
  virtual void scatter_add_rows(Matrix in, Matrix ids, int64_t first_id, Matrix table) = 0;

  // out = scale * a b, computed in a's type. `b` may have another, and `out` has a's or is fp32.
  virtual void matmul(Operand a, Operand b, Matrix out, Write write = Write::kOverwrite, float scale = 1) = 0;
  virtual void multiply_by_weight(const WeightProduct& call) = 0;

  // `in` and all gradients are fp32. Backward adds to `grad_in` and, if it is wanted, to `grad_weight`.
  virtual void rms_norm(Matrix in, Matrix weight, float eps, Matrix out) = 0;
  virtual void rms_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                                 Matrix grad_weight) = 0;

  // Rotates each head of `heads` in place, pairing element j with j + head_dim / 2. A row of `angles` holds the
  // token's head_dim / 2 cosines and then its sines. The backward pass is the inverse rotation.
  virtual void rope(Matrix heads, Matrix angles, bool inverse) = 0;

  // out = silu(gate) * up, with gate and up side by side in `gate_up`.
  virtual void swiglu(Matrix gate_up, Matrix out) = 0;
  virtual void swiglu_backward(Matrix gate_up, Matrix grad_out, Matrix grad_gate_up) = 0;

  // Causal, in blocks: memory is linear in the length. Backward needs queries and keys to be the same rows.
  virtual void attention(const Attention& call) = 0;
  virtual void attention_backward(const Attention& call, const AttentionGradients& grads) = 0;

  // Folds the fp32 `logits` of the ids from `first_id` on into `state`. If wanted, `others` receives
  // exp(logit - new max) with zero at the target, and `running`, a sum weighted by earlier tiles' `others`, is
  // rescaled to the new max.
  virtual void softmax_tile(Matrix logits, int64_t first_id, Matrix targets, Matrix state, Matrix others,
                            Matrix running) = 0;

  // Adds the squares of an fp32 vector of whole blocks to `sum`.
  virtual void sum_squares(Matrix values, ExactSum& sum) = 0;

  virtual void adamw(const AdamWTile& tile, const AdamWStep& step) = 0;
};

// Written in ATen. The reference for the tuned kernels.
std::unique_ptr<Kernels> make_portable_kernels();

// oneDNN's products and Highway's vectors. Null in a build without them.
std::unique_ptr<Kernels> make_tuned_kernels();

// The same kernels, with each call timed for base/profile.h.
std::unique_ptr<Kernels> profiled(std::unique_ptr<Kernels> kernels);

// The threads that every kernel uses from now on.
void set_threads(int count);

// Keeps the kernels that this thread calls on this thread, so that work in the background starts no second team.
void run_kernels_on_this_thread_only();

}  // namespace shardtune::ops
