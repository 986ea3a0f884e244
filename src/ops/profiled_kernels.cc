#include <algorithm>

#include "base/profile.h"
#include "ops/kernels.h"

namespace shardtune::ops {
namespace {

// The model uses plain matmuls for its weights' gradients, and for thin ones.
std::string_view name_matmul(const Operand& a) {
  return a.transposed ? "product, weight gradient" : "product, LoRA or bias";
}

std::string_view name_matmul(const WeightMatmul& call) {
  if (call.int8) return call.weight.transposed ? "int8 product, forward" : "int8 product, backward";
  return call.weight.transposed ? "product, forward" : "product, backward";
}

std::string_view name_matmul(const GroupedMatmul& call) {
  constexpr int64_t kWidestThin = 64;
  return std::min(call.in.cols, call.out.cols) <= kWidestThin ? "grouped product, LoRA or bias" : "grouped product";
}

double operations_of(const Operand& a, const Matrix& out) { return 2 * static_cast<double>(out.size() * a.cols()); }

// Of one of attention's matmuls, over the pairs of a query and a key that it sees.
double operations_of(const Attention& call) {
  const auto pairs_up_to = [&](int64_t position) {
    const int64_t widest = call.window > 0 ? std::min(call.window, position) : position;
    return widest * (widest + 1) / 2 + (position - widest) * widest;
  };
  int64_t pairs = 0;
  for (const Segment& segment : call.segments) {
    pairs += pairs_up_to(segment.keys) - pairs_up_to(segment.keys - segment.queries);
  }
  return 2 * static_cast<double>(pairs * call.query.cols);
}

double operations_of(const WeightMatmul& call) {
  double operations = operations_of(call.in, call.out);
  for (const ThinMatmul& thin : call.additions) operations += operations_of(thin.a, thin.part_of(call.out));
  return operations;
}

class ProfiledKernels final : public Kernels {
 public:
  explicit ProfiledKernels(std::unique_ptr<Kernels> inner) : inner_(std::move(inner)) {}

  std::unique_ptr<Kernels> another() const override { return profiled(inner_->another()); }
  Kernels& portable() override { return inner_->portable(); }
  bool is_on_host() const override { return inner_->is_on_host(); }
  Allocation allocate(int64_t bytes) override { return inner_->allocate(bytes); }
  Allocation allocate_pinned(int64_t bytes) override { return inner_->allocate_pinned(bytes); }
  Mark mark() override { return inner_->mark(); }
  void follow(const Mark& mark) override { inner_->follow(mark); }
  void finish() override { inner_->finish(); }
  void enqueue(const std::function<void()>& work) override { inner_->enqueue(work); }

  void start_copy(Matrix in, Matrix out) override {
    timed("copy", [&] { inner_->start_copy(in, out); });
  }
  void sum(std::span<const Matrix> vectors, float scale, Matrix out, Write write) override {
    timed("sum", [&] { inner_->sum(vectors, scale, out, write); });
  }
  void encode_fp8(Matrix blocks, Matrix packed) override {
    timed("encode_fp8", [&] { inner_->encode_fp8(blocks, packed); });
  }
  void decode_fp8(Matrix packed, Matrix blocks) override {
    timed("decode_fp8", [&] { inner_->decode_fp8(packed, blocks); });
  }
  void zero(Matrix out) override {
    timed("zero", [&] { inner_->zero(out); });
  }
  void copy(Matrix in, Matrix out, Write write) override {
    timed("copy", [&] { inner_->copy(in, out, write); });
  }
  void scale_rows(Matrix in, Matrix scales, Matrix out, Write write) override {
    timed("scale_rows", [&] { inner_->scale_rows(in, scales, out, write); });
  }
  void quantise(Code code, Matrix blocks, Matrix packed) override {
    timed("quantise", [&] { inner_->quantise(code, blocks, packed); });
  }
  void dequantise(Code code, Matrix packed, Matrix blocks) override {
    timed("dequantise", [&] { inner_->dequantise(code, packed, blocks); });
  }
  void scale_columns(Matrix in, Matrix scales, Matrix out, Write write) override {
    timed("scale_columns", [&] { inner_->scale_columns(in, scales, out, write); });
  }
  void row_norms(Matrix in, Matrix out) override {
    timed("row_norms", [&] { inner_->row_norms(in, out); });
  }
  void column_dots(Matrix a, Matrix b, Matrix out, Write write) override {
    timed("column_dots", [&] { inner_->column_dots(a, b, out, write); });
  }
  void divide(Matrix a, Matrix b, Matrix out, Write write) override {
    timed("divide", [&] { inner_->divide(a, b, out, write); });
  }
  void dropout(Matrix in, const Draw& draw, float rate, Matrix out, Write write) override {
    timed("dropout", [&] { inner_->dropout(in, draw, rate, out, write); });
  }
  void add_noise(const Draw& draw, Matrix scales, Matrix out) override {
    timed("add_noise", [&] { inner_->add_noise(draw, scales, out); });
  }
  void soft_cap(Matrix values, float cap) override {
    timed("soft_cap", [&] { inner_->soft_cap(values, cap); });
  }
  void soft_cap_backward(Matrix capped, float cap, Matrix grad) override {
    timed("soft_cap_backward", [&] { inner_->soft_cap_backward(capped, cap, grad); });
  }
  void gather_rows(Matrix table, int64_t first_id, Matrix ids, Matrix out) override {
    timed("gather_rows", [&] { inner_->gather_rows(table, first_id, ids, out); });
  }
  void scatter_add_rows(Matrix in, Matrix ids, int64_t first_id, Matrix table) override {
    timed("scatter_add_rows", [&] { inner_->scatter_add_rows(in, ids, first_id, table); });
  }
  void matmul(Operand a, Operand b, Matrix out, Write write, float scale) override {
    timed(name_matmul(a), [&] { inner_->matmul(a, b, out, write, scale); }, operations_of(a, out));
  }
  void multiply_by_weight(const WeightMatmul& call) override {
    timed(name_matmul(call), [&] { inner_->multiply_by_weight(call); }, operations_of(call));
  }
  void multiply_by_codes(const WeightMatmul& call, const CodedWeight& weight) override {
    timed("product, from codes", [&] { inner_->multiply_by_codes(call, weight); }, operations_of(call));
  }
  void round_to_int8(Operand weight, Matrix words) override {
    timed("round_to_int8", [&] { inner_->round_to_int8(weight, words); });
  }
  void multiply_by_int8(const WeightMatmul& call, Matrix words) override {
    timed("int8 product, rounded ahead", [&] { inner_->multiply_by_int8(call, words); }, operations_of(call));
  }
  void dropped_matmul(const DroppedMatmul& call) override {
    timed("dropout and product, LoRA", [&] { inner_->dropped_matmul(call); });
  }
  void dropped_matmul_backward(const DroppedMatmul& call, Matrix grad_a, Write write, Matrix grad_in) override {
    timed("dropout and product, LoRA", [&] { inner_->dropped_matmul_backward(call, grad_a, write, grad_in); });
  }
  void norm_heads(const HeadsNorm& call) override {
    timed("norm_heads", [&] { inner_->norm_heads(call); });
  }
  void norm_heads_backward(const HeadsNorm& call, Matrix grad_weight, Matrix grad_bias) override {
    timed("norm_heads_backward", [&] { inner_->norm_heads_backward(call, grad_weight, grad_bias); });
  }
  void append_to_cache(Matrix rows, std::span<const Segment> segments, Matrix cache) override {
    timed("copy", [&] { inner_->append_to_cache(rows, segments, cache); });
  }
  void rms_norm(Matrix in, Matrix weight, float eps, Matrix out) override {
    timed("rms_norm", [&] { inner_->rms_norm(in, weight, eps, out); });
  }
  void rms_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                         Matrix grad_weight) override {
    timed("rms_norm_backward", [&] { inner_->rms_norm_backward(in, weight, eps, grad_out, grad_in, grad_weight); });
  }
  void layer_norm(Matrix in, Matrix weight, Matrix bias, float eps, Matrix out) override {
    timed("layer_norm", [&] { inner_->layer_norm(in, weight, bias, eps, out); });
  }
  void layer_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in, Matrix grad_weight,
                           Matrix grad_bias) override {
    timed("layer_norm_backward",
          [&] { inner_->layer_norm_backward(in, weight, eps, grad_out, grad_in, grad_weight, grad_bias); });
  }
  void rope(Matrix heads, Matrix angles, bool inverse, int64_t head_dim) override {
    timed("rope", [&] { inner_->rope(heads, angles, inverse, head_dim); });
  }
  void gate(const Gating& in, Matrix out, Gate kind) override {
    timed("gate", [&] { inner_->gate(in, out, kind); });
  }
  void gate_backward(const Gating& in, Matrix grad_out, const Gating& grads, Gate kind) override {
    timed("gate_backward", [&] { inner_->gate_backward(in, grad_out, grads, kind); });
  }
  void clamped_gate(Matrix pairs, Matrix out, ClampedGate kind) override {
    timed("clamped_gate", [&] { inner_->clamped_gate(pairs, out, kind); });
  }
  void clamped_gate_backward(Matrix pairs, Matrix grad_out, Matrix grad_pairs, ClampedGate kind) override {
    timed("clamped_gate_backward", [&] { inner_->clamped_gate_backward(pairs, grad_out, grad_pairs, kind); });
  }
  void copy_heads(const HeadParts& in, const HeadParts& out, int64_t heads, int64_t width) override {
    timed("copy_heads", [&] { inner_->copy_heads(in, out, heads, width); });
  }
  void row_dots(Matrix a, Matrix b, Matrix out) override {
    timed("row_dots", [&] { inner_->row_dots(a, b, out); });
  }
  void grouped_matmul(const GroupedMatmul& call) override {
    timed(
        name_matmul(call), [&] { inner_->grouped_matmul(call); },
        operations_of(call.in, call.out) + operations_of(call.thin, call.out));
  }
  void grouped_outer_product(RowGroups groups, Matrix a, Matrix b, Matrix out, Write write, float scale) override {
    timed(
        "grouped product, weight gradient", [&] { inner_->grouped_outer_product(groups, a, b, out, write, scale); },
        operations_of(a, b));
  }
  void route(const Routing& call) override {
    timed("route", [&] { inner_->route(call); });
  }
  void route_backward(const Routing& call, const RoutingGradients& grads) override {
    timed("route_backward", [&] { inner_->route_backward(call, grads); });
  }
  void convolution(const Convolution& call) override {
    timed("convolution", [&] { inner_->convolution(call); });
  }
  void convolution_backward(const Convolution& call, const ConvolutionGradients& grads) override {
    timed("convolution_backward", [&] { inner_->convolution_backward(call, grads); });
  }
  void recurrence(const Recurrence& call) override {
    timed("recurrence", [&] { inner_->recurrence(call); });
  }
  void recurrence_backward(const Recurrence& call, const RecurrenceGradients& grads) override {
    timed("recurrence_backward", [&] { inner_->recurrence_backward(call, grads); });
  }
  void attention_sinks(const Attention& call, Matrix sinks) override {
    timed("attention_sinks", [&] { inner_->attention_sinks(call, sinks); });
  }
  void attention_sinks_backward(const Attention& call, Matrix sinks, Matrix grad_out, Matrix grad_sinks) override {
    timed("attention_sinks_backward", [&] { inner_->attention_sinks_backward(call, sinks, grad_out, grad_sinks); });
  }
  void attention(const Attention& call) override {
    timed("attention", [&] { inner_->attention(call); }, 2 * operations_of(call));
  }
  void attention_backward(const Attention& call, const AttentionGradients& grads) override {
    timed("attention_backward", [&] { inner_->attention_backward(call, grads); }, 5 * operations_of(call));
  }
  void softmax_tile(Matrix logits, int64_t first_id, Matrix targets, Matrix state, Matrix others,
                    Matrix running) override {
    timed("softmax_tile", [&] { inner_->softmax_tile(logits, first_id, targets, state, others, running); });
  }
  void softmax_log_probs(Matrix state, Matrix out) override {
    timed("softmax_log_probs", [&] { inner_->softmax_log_probs(state, out); });
  }
  void softmax_scales(const SoftmaxScales& call) override {
    timed("softmax_scales", [&] { inner_->softmax_scales(call); });
  }
  void sample_tokens(Matrix logits, std::span<const RowSampling> rows, Matrix out) override {
    timed("sample_tokens", [&] { inner_->sample_tokens(logits, rows, out); });
  }
  void divergence_tile(const DivergenceTile& tile, const DivergenceSweep& sweep) override {
    timed("divergence_tile", [&] { inner_->divergence_tile(tile, sweep); });
  }
  void divergence_result(const DivergenceResult& call) override {
    timed("divergence_result", [&] { inner_->divergence_result(call); });
  }
  void divergence_gradient(const DivergenceTile& tile, Matrix scales, Matrix out) override {
    timed("divergence_gradient", [&] { inner_->divergence_gradient(tile, scales, out); });
  }
  void sum_squares(Matrix values, ExactSum& sum) override {
    timed("sum_squares", [&] { inner_->sum_squares(values, sum); });
  }
  void adamw(const AdamWTile& tile, const AdamWStep& step) override {
    timed("adamw", [&] { inner_->adamw(tile, step); });
  }
  void sgd(const SgdTile& tile, const SgdStep& step) override {
    timed("sgd", [&] { inner_->sgd(tile, step); });
  }

 private:
  template <typename Call>
  void timed(std::string_view name, const Call& call, double operations = 0) {
    const profile::Span span(name, profile::Kind::kKernel, operations);
    call();
    // A device's time shows only if the host waits for it.
    inner_->finish();
  }

  std::unique_ptr<Kernels> inner_;
};

}  // namespace

std::unique_ptr<Kernels> profiled(std::unique_ptr<Kernels> kernels) {
  return std::make_unique<ProfiledKernels>(std::move(kernels));
}

}  // namespace shardtune::ops
