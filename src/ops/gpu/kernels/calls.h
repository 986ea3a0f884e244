#pragma once

#include <array>

#include "ops/gpu/kernels/launch_shape.h"
#include "ops/kernels.h"

// The arguments of our CUDA kernels, which mean what they do in ops/kernels.h. Unless it says otherwise, a kernel has a
// thread for each pack of its output. One with `lanes` gives each row a team of that many threads, a power of two.
// A `base` is what the result is added to, and is absent when the output is overwritten.
namespace shardtune::ops::gpu::kernels {

struct Sum {
  static constexpr const char* kName = "Sum";
  static constexpr int kMostTerms = 8;
  std::array<Matrix, kMostTerms> terms;
  int count;
  float scale;
  Matrix base, out;
};

struct Copy {
  static constexpr const char* kName = "Copy";
  Matrix in, base, out;
};

// A thread block for each square tile.
struct Transpose {
  static constexpr const char* kName = "Transpose";
  static constexpr int kSide = 32;
  Matrix in, out;
};

// `scales` is one row or one column.
struct Scale {
  static constexpr const char* kName = "Scale";
  Matrix in, scales, base, out;
};

struct Divide {
  static constexpr const char* kName = "Divide";
  Matrix a, b, base, out;
};

struct Dropout {
  static constexpr const char* kName = "Dropout";
  Matrix in;
  Draw draw;
  float rate, gain;
  Matrix base, out;
};

struct AddNoise {
  static constexpr const char* kName = "AddNoise";
  Draw draw;
  Matrix scales, out;
};

struct Activate {
  static constexpr const char* kName = "Activate";
  Gating in;
  Matrix out;
  Gate kind;
};

struct ActivateBackward {
  static constexpr const char* kName = "ActivateBackward";
  Gating in;
  Matrix grad_out;
  Gating grads;
  Gate kind;
};

struct ActivateClamped {
  static constexpr const char* kName = "ActivateClamped";
  Matrix pairs, out;
  ClampedGate kind;
};

// A thread for each pack of `grad_out`.
struct ActivateClampedBackward {
  static constexpr const char* kName = "ActivateClampedBackward";
  Matrix pairs, grad_out, grad_pairs;
  ClampedGate kind;
};

// A thread for each pack of a head's first half.
struct Rope {
  static constexpr const char* kName = "Rope";
  Matrix heads, angles;
  int64_t head_dim;
  float direction;
};

struct CopyHeads {
  static constexpr const char* kName = "CopyHeads";
  HeadParts in, out;
  int64_t heads, width;
};

// Here a row is one head of one token.
struct Sinks {
  static constexpr const char* kName = "Sinks";
  Matrix sinks, out, log_sum_exp;
  int lanes;
};

struct SinksBackward {
  static constexpr const char* kName = "SinksBackward";
  Matrix sinks, out, log_sum_exp, grad_out;
  Matrix terms;  // [tokens, heads], whose columns sum to the gradient.
  int lanes;
};

struct Norm {
  static constexpr const char* kName = "Norm";
  Matrix in, weight, bias, out;
  float eps;
  bool centres;
  int lanes;
};

// With fewer teams than rows, each takes several.
struct NormBackward {
  static constexpr const char* kName = "NormBackward";
  Matrix in, weight, grad_out, grad_in;
  Matrix weight_terms, bias_terms;  // A row for each team, if wanted. Their columns sum to the gradients.
  float eps;
  bool centres;
  int lanes;
};

struct RowDots {
  static constexpr const char* kName = "RowDots";
  Matrix a, b, out;
  bool takes_root;
  int lanes;
};

// Each row of `out` sums `rows_each` rows. A thread block for each kColumns of its elements.
struct ColumnDots {
  static constexpr const char* kName = "ColumnDots";
  static constexpr int kColumns = 32;
  Matrix a, b;  // An absent `b` is all ones.
  int64_t rows_each;
  Matrix base, out;
};

// Adds the mantissa of each block's sum to one of its exponent's bins.
struct SumSquares {
  static constexpr const char* kName = "SumSquares";
  static constexpr int kBlocksEach = 64;  // Of kBlockElements, for a thread block.
  Matrix blocks;
  Matrix bins;  // [exponents, 2 * some] in int32, which are pairs that hold an int64.
};

struct GatherRows {
  static constexpr const char* kName = "GatherRows";
  Matrix table, ids, out;
  int64_t first_id;
};

// Chains the tokens that have the same id. A warp for each token.
struct LinkRows {
  static constexpr const char* kName = "LinkRows";
  Matrix ids;
  int64_t first_id, end_id;
  Matrix links;  // [tokens, 2]: whether it is the first, and the next or else `tokens`.
};

// A thread for each pack of `in`. The first token of a chain adds them all, in order, and so needs no atomics.
struct ScatterAddRows {
  static constexpr const char* kName = "ScatterAddRows";
  Matrix in, ids, links, table;
  int64_t first_id;
};

struct SoftCap {
  static constexpr const char* kName = "SoftCap";
  Matrix values;
  float cap;
};

struct SoftCapBackward {
  static constexpr const char* kName = "SoftCapBackward";
  Matrix capped, grad;
  float cap;
};

struct SoftmaxTile {
  static constexpr const char* kName = "SoftmaxTile";
  Matrix logits, targets, state, others, running;
  int64_t first_id;
  int lanes;
};

// A thread for each token.
struct FinishSoftmax {
  static constexpr const char* kName = "FinishSoftmax";
  SoftmaxScales scales;  // Of which only `state` need be there.
  Matrix log_probs;
};

// With no repetition penalty, top-k or top-p.
struct SampleTokens {
  static constexpr const char* kName = "SampleTokens";
  enum Setting : uint8_t { kInverseTemperature, kIsGreedy, kKeyLow, kKeyHigh };
  Matrix logits;
  Matrix settings;  // [rows, 4] in words.
  Matrix out;
  int lanes;
};

// A warp for each token, which has a lane for each choice and each group.
struct Route {
  static constexpr const char* kName = "Route";
  static constexpr int kMostExperts = 1024;
  Routing routing;
  Matrix share_terms;  // [tokens, experts], if wanted.
};

struct RouteBackward {
  static constexpr const char* kName = "RouteBackward";
  Routing routing;
  RoutingGradients grads;
  Matrix scale_terms;  // [tokens, experts], if wanted.
};

struct Quantise {
  static constexpr const char* kName = "Quantise";
  Matrix blocks, boundaries, packed;
  Code code;
};

struct EncodeFp8 {
  static constexpr const char* kName = "EncodeFp8";
  Matrix blocks, packed;
};

struct Dequantise {
  static constexpr const char* kName = "Dequantise";
  static constexpr int kPacksEach = 4;  // For a thread.
  Matrix packed, levels, blocks;
  int bits;
  int group;
  bool has_byte_scales;
};

// out = base + in weight^T, from the weight's words in NF4. A warp for each column of each kRows rows.
struct Nf4Matmul {
  static constexpr const char* kName = "Nf4Matmul";
  static constexpr int kRows = 4;
  static constexpr int kPacksEach = 4;  // That a thread reads at once.
  Matrix in, packed, levels, base, out;
};

struct AdamW {
  static constexpr const char* kName = "AdamW";
  AdamWTile tile;
  AdamWStep step;
};

struct Sgd {
  static constexpr const char* kName = "Sgd";
  SgdTile tile;
  SgdStep step;
};

}  // namespace shardtune::ops::gpu::kernels
