#include "base/profile.h"
#include "ops/kernels.h"

namespace shardtune::ops {
namespace {

// The model uses plain products for its weights' gradients, and for thin ones.
std::string_view name_product(const Operand& a) {
  return a.transposed ? "product, weight gradient" : "product, LoRA or bias";
}

std::string_view name_product(const WeightProduct& call) {
  if (call.int8) return call.weight.transposed ? "int8 product, forward" : "int8 product, backward";
  return call.weight.transposed ? "product, forward" : "product, backward";
}

double operations_of(const Operand& a, const Matrix& out) { return 2 * static_cast<double>(out.size() * a.cols()); }

// Of one of attention's products, over the pairs of a query and a key that it sees.
double operations_of(const Attention& call) {
  int64_t pairs = 0;
  for (const Segment& segment : call.segments) {
    pairs += segment.queries * segment.keys - segment.queries * (segment.queries - 1) / 2;
  }
  return 2 * static_cast<double>(pairs * call.query.cols);
}

profile::Span timed(std::string_view name, double operations = 0) { return {name, profile::Kind::kKernel, operations}; }

class ProfiledKernels final : public Kernels {
 public:
  explicit ProfiledKernels(std::unique_ptr<Kernels> inner) : inner_(std::move(inner)) {}

  std::unique_ptr<Kernels> another() const override { return profiled(inner_->another()); }
  Allocation allocate(int64_t bytes) override { return inner_->allocate(bytes); }

  void zero(Matrix out) override {
    const profile::Span span = timed("zero");
    inner_->zero(out);
  }

  void copy(Matrix in, Matrix out, Write write) override {
    const profile::Span span = timed("copy");
    inner_->copy(in, out, write);
  }

  void sum(std::span<const Matrix> vectors, float scale, Matrix out, Write write) override {
    const profile::Span span = timed("sum");
    inner_->sum(vectors, scale, out, write);
  }

  void encode_fp8(Matrix blocks, Matrix packed) override {
    const profile::Span span = timed("encode_fp8");
    inner_->encode_fp8(blocks, packed);
  }

  void decode_fp8(Matrix packed, Matrix blocks) override {
    const profile::Span span = timed("decode_fp8");
    inner_->decode_fp8(packed, blocks);
  }

  void scale_rows(Matrix in, Matrix scales, Matrix out, Write write) override {
    const profile::Span span = timed("scale_rows");
    inner_->scale_rows(in, scales, out, write);
  }

  void gather_rows(Matrix table, int64_t first_id, Matrix ids, Matrix out) override {
    const profile::Span span = timed("gather_rows");
    inner_->gather_rows(table, first_id, ids, out);
  }

  void scatter_add_rows(Matrix in, Matrix ids, int64_t first_id, Matrix table) override {
    const profile::Span span = timed("scatter_add_rows");
    inner_->scatter_add_rows(in, ids, first_id, table);
  }

  void matmul(Operand a, Operand b, Matrix out, Write write, float scale) override {
    const profile::Span span = timed(name_product(a), operations_of(a, out));
    inner_->matmul(a, b, out, write, scale);
  }

  void multiply_by_weight(const WeightProduct& call) override {
    double operations = operations_of(call.in, call.out);
    for (const ThinProduct& thin : call.additions) operations += operations_of(thin.a, thin.part_of(call.out));
    const profile::Span span = timed(name_product(call), operations);
    inner_->multiply_by_weight(call);
  }

  void rms_norm(Matrix in, Matrix weight, float eps, Matrix out) override {
    const profile::Span span = timed("rms_norm");
    inner_->rms_norm(in, weight, eps, out);
  }

  void rms_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                         Matrix grad_weight) override {
    const profile::Span span = timed("rms_norm_backward");
    inner_->rms_norm_backward(in, weight, eps, grad_out, grad_in, grad_weight);
  }

  void rope(Matrix heads, Matrix angles, bool inverse) override {
    const profile::Span span = timed("rope");
    inner_->rope(heads, angles, inverse);
  }

  void swiglu(Matrix gate_up, Matrix out) override {
    const profile::Span span = timed("swiglu");
    inner_->swiglu(gate_up, out);
  }

  void swiglu_backward(Matrix gate_up, Matrix grad_out, Matrix grad_gate_up) override {
    const profile::Span span = timed("swiglu_backward");
    inner_->swiglu_backward(gate_up, grad_out, grad_gate_up);
  }

  void attention(const Attention& call) override {
    const profile::Span span = timed("attention", 2 * operations_of(call));
    inner_->attention(call);
  }

  void attention_backward(const Attention& call, const AttentionGradients& grads) override {
    const profile::Span span = timed("attention_backward", 5 * operations_of(call));
    inner_->attention_backward(call, grads);
  }

  void softmax_tile(Matrix logits, int64_t first_id, Matrix targets, Matrix state, Matrix others,
                    Matrix running) override {
    const profile::Span span = timed("softmax_tile");
    inner_->softmax_tile(logits, first_id, targets, state, others, running);
  }

  void sum_squares(Matrix values, ExactSum& sum) override {
    const profile::Span span = timed("sum_squares");
    inner_->sum_squares(values, sum);
  }

  void adamw(const AdamWTile& tile, const AdamWStep& step) override {
    const profile::Span span = timed("adamw");
    inner_->adamw(tile, step);
  }

 private:
  std::unique_ptr<Kernels> inner_;
};

}  // namespace

std::unique_ptr<Kernels> profiled(std::unique_ptr<Kernels> kernels) {
  return std::make_unique<ProfiledKernels>(std::move(kernels));
}

}  // namespace shardtune::ops
