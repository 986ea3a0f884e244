#pragma once

#include "base/quantity.h"
#include "ops/gpu/fused/start_up_check.h"
#include "ops/gpu/kernels/launch_shape.h"
#include "ops/gpu/launcher.h"
#include "ops/gpu/stream_kernels.h"

namespace shardtune::ops::gpu {

// All that is not a product or attention, as launches of ops/gpu/kernels. What the start-up check rejected keeps its
// portable form.
class FusedKernels : public StreamKernels {
 public:
  using StreamKernels::StreamKernels;

  void copy(Matrix in, Matrix out, Write write) override;
  void transpose(Matrix in, Matrix out) override;
  void sum(std::span<const Matrix> vectors, float scale, Matrix out, Write write) override;
  void scale_rows(Matrix in, Matrix scales, Matrix out, Write write) override;
  void divide(Matrix a, Matrix b, Matrix out, Write write) override;
  void dropout(Matrix in, const Draw& draw, float rate, Matrix out, Write write) override;
  void add_noise(const Draw& draw, Matrix scales, Matrix out) override;
  void gather_rows(Matrix table, int64_t first_id, Matrix ids, Matrix out) override;
  void scatter_add_rows(Matrix in, Matrix ids, int64_t first_id, Matrix table) override;
  void row_norms(Matrix in, Matrix out) override;
  void row_dots(Matrix a, Matrix b, Matrix out) override;
  void column_dots(Matrix a, Matrix b, Matrix out, Write write) override;

  void rms_norm(Matrix in, Matrix weight, float eps, Matrix out) override;
  void rms_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                         Matrix grad_weight) override;
  void layer_norm(Matrix in, Matrix weight, Matrix bias, float eps, Matrix out) override;
  void layer_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in, Matrix grad_weight,
                           Matrix grad_bias) override;
  void gate(const Gating& in, Matrix out, Gate kind) override;
  void gate_backward(const Gating& in, Matrix grad_out, const Gating& grads, Gate kind) override;
  void clamped_gate(Matrix pairs, Matrix out, ClampedGate kind) override;
  void clamped_gate_backward(Matrix pairs, Matrix grad_out, Matrix grad_pairs, ClampedGate kind) override;
  void rope(Matrix heads, Matrix angles, bool inverse, int64_t head_dim) override;
  void copy_heads(const HeadParts& in, const HeadParts& out, int64_t heads, int64_t width) override;
  void attention_sinks(const Attention& call, Matrix sinks) override;
  void attention_sinks_backward(const Attention& call, Matrix sinks, Matrix grad_out, Matrix grad_sinks) override;
  void route(const Routing& call) override;
  void route_backward(const Routing& call, const RoutingGradients& grads) override;
  void soft_cap(Matrix values, float cap) override;
  void soft_cap_backward(Matrix capped, float cap, Matrix grad) override;
  void softmax_tile(Matrix logits, int64_t first_id, Matrix targets, Matrix state, Matrix others,
                    Matrix running) override;
  void softmax_log_probs(Matrix state, Matrix out) override;
  void softmax_scales(const SoftmaxScales& call) override;
  void sample_tokens(Matrix logits, std::span<const RowSampling> rows, Matrix out) override;

  void encode_fp8(Matrix blocks, Matrix packed) override;
  void decode_fp8(Matrix packed, Matrix blocks) override;
  void quantise(Code code, Matrix blocks, Matrix packed) override;
  void dequantise(Code code, Matrix packed, Matrix blocks) override;
  void multiply_by_codes(const WeightMatmul& call, const CodedWeight& weight) override;
  void sum_squares(Matrix values, ExactSum& sum) override;
  void adamw(const AdamWTile& tile, const AdamWStep& step) override;
  void sgd(const SgdTile& tile, const SgdStep& step) override;

 protected:
  template <typename Call>
  static bool trusts() {
    return is_trusted(Call::kName);
  }

  template <typename Call>
  void launch_blocks(int64_t thread_blocks, const Call& call) const {
    view_.make_current();
    if (thread_blocks > 0) launcher::launch(Call::kName, thread_blocks, &call);
  }

  template <typename Call>
  void launch_threads(int64_t threads, const Call& call) const {
    launch_blocks(ceil_div(threads, kernels::kThreads), call);
  }

  template <typename Call>
  void launch_packs(const Matrix& matrix, const Call& call) const {
    launch_threads(matrix.rows * kernels::packs_in(matrix.cols), call);
  }

  // The size of the team that takes a row.
  static int lanes_for(int64_t cols);

  static Matrix base_of(const Matrix& out, Write write) { return write == Write::kAdd ? out : Matrix(); }

  // Memory for this stream's next launches. It may be dropped once they have been asked for.
  struct Scratch {
    at::Tensor owner;
    Matrix matrix;
  };
  Scratch scratch(int64_t rows, int64_t cols, DType type = DType::kF32) const;

  // Of a tensor with two dimensions and 32-bit or 16-bit elements.
  static Matrix matrix_of(const at::Tensor& tensor, DType type);

  // Adds the sums of the columns of `terms` to `out`, if that is wanted.
  void add_columns(const Matrix& terms, const Matrix& out);

 private:
  void norm_backward(bool centres, Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                     Matrix grad_weight, Matrix grad_bias);
  void decode(Matrix packed, Code code, int64_t group, Matrix blocks);
};

}  // namespace shardtune::ops::gpu
