#pragma once

#include "ops/kernels.h"
#include "ops/tuned/scratch.h"

namespace shardtune::ops::tuned {

// The kernels are defined in the files beside this one.
class TunedKernels final : public Kernels {
 public:
  std::unique_ptr<Kernels> another() const override { return std::make_unique<TunedKernels>(); }
  Kernels& portable() override;
  void sum(std::span<const Matrix> vectors, float scale, Matrix out, Write write) override;
  void encode_fp8(Matrix blocks, Matrix packed) override;
  void decode_fp8(Matrix packed, Matrix blocks) override;
  void zero(Matrix out) override;
  void copy(Matrix in, Matrix out, Write write) override;
  void scale_rows(Matrix in, Matrix scales, Matrix out, Write write) override;
  void quantise(Code code, Matrix blocks, Matrix packed) override;
  void dequantise(Code code, Matrix packed, Matrix blocks) override;
  void scale_columns(Matrix in, Matrix scales, Matrix out, Write write) override;
  void row_norms(Matrix in, Matrix out) override;
  void column_dots(Matrix a, Matrix b, Matrix out, Write write) override;
  void divide(Matrix a, Matrix b, Matrix out, Write write) override;
  void dropout(Matrix in, const Draw& draw, float rate, Matrix out, Write write) override;
  void add_noise(const Draw& draw, Matrix scales, Matrix out) override;
  void soft_cap(Matrix values, float cap) override;
  void soft_cap_backward(Matrix capped, float cap, Matrix grad) override;
  void gather_rows(Matrix table, int64_t first_id, Matrix ids, Matrix out) override;
  void scatter_add_rows(Matrix in, Matrix ids, int64_t first_id, Matrix table) override;
  void matmul(Operand a, Operand b, Matrix out, Write write, float scale) override;
  void multiply_by_weight(const WeightMatmul& call) override;
  void multiply_by_codes(const WeightMatmul& call, const CodedWeight& weight) override;
  void round_to_int8(Operand weight, Matrix words) override;
  void multiply_by_int8(const WeightMatmul& call, Matrix words) override;
  void rms_norm(Matrix in, Matrix weight, float eps, Matrix out) override;
  void rms_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                         Matrix grad_weight) override;
  void rope(Matrix heads, Matrix angles, bool inverse, int64_t head_dim) override;
  void copy_heads(const HeadParts& in, const HeadParts& out, int64_t heads, int64_t width) override;
  void row_dots(Matrix a, Matrix b, Matrix out) override;
  void grouped_matmul(const GroupedMatmul& call) override;
  void grouped_outer_product(RowGroups groups, Matrix a, Matrix b, Matrix out, Write write, float scale) override;
  void route(const Routing& call) override;
  void route_backward(const Routing& call, const RoutingGradients& grads) override;
  void convolution(const Convolution& call) override;
  void convolution_backward(const Convolution& call, const ConvolutionGradients& grads) override;
  void recurrence(const Recurrence& call) override;
  void recurrence_backward(const Recurrence& call, const RecurrenceGradients& grads) override;
  void gate(const Gating& in, Matrix out, Gate kind) override;
  void gate_backward(const Gating& in, Matrix grad_out, const Gating& grads, Gate kind) override;
  void attention(const Attention& call) override;
  void attention_backward(const Attention& call, const AttentionGradients& grads) override;
  void softmax_tile(Matrix logits, int64_t first_id, Matrix targets, Matrix state, Matrix others,
                    Matrix running) override;
  void softmax_log_probs(Matrix state, Matrix out) override;
  void softmax_scales(const SoftmaxScales& call) override;
  void divergence_tile(const DivergenceTile& tile, const DivergenceSweep& sweep) override;
  void divergence_result(const DivergenceResult& call) override;
  void divergence_gradient(const DivergenceTile& tile, Matrix scales, Matrix out) override;
  void sample_tokens(Matrix logits, std::span<const RowSampling> rows, Matrix out) override;
  void sum_squares(Matrix values, ExactSum& sum) override;
  void adamw(const AdamWTile& tile, const AdamWStep& step) override;
  void sgd(const SgdTile& tile, const SgdStep& step) override;

 private:
  class MatmulCache;

  // `matrix` itself if it has that type, and otherwise a copy that lasts until the next one in the same `slot`.
  Matrix converted(const Matrix& matrix, DType type, int slot = 0);

  std::unique_ptr<Kernels> portable_;  // Made when first needed, as that loads libtorch.
  std::shared_ptr<MatmulCache> compiled_;
  std::array<Scratch, 3> conversions_;
  Scratch partial_sums_;
  Scratch per_thread_;
};

}  // namespace shardtune::ops::tuned
