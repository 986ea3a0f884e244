#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "base/quantity.h"
#include "ops/int8.h"
#include "ops/portable/tensor.h"

namespace shardtune::ops {
namespace portable {
namespace {

// What `rows` are worth once rounded to codes. `extents_of` takes [rows, blocks, int8::kBlock].
template <typename Extents>
at::Tensor rounded_in_blocks(const at::Tensor& rows, float limit, const Extents& extents_of) {
  const int64_t depth = rows.size(1);
  const at::Tensor padded = at::constant_pad_nd(rows, {0, round_up(depth, int8::kBlock) - depth});
  const at::Tensor blocks = padded.unflatten(1, {-1, int8::kBlock});
  const at::Tensor extents = extents_of(blocks).clamp_min(int8::kLeastExtent).unsqueeze(2);
  const at::Tensor codes = blocks.mul(extents.new_full({1}, limit).div(extents)).round_();
  return codes.mul_(extents.div(limit)).flatten(1).narrow(1, 0, depth);
}

at::Tensor rounded_as_activations(const at::Tensor& rows) {
  return rounded_in_blocks(rows, int8::kActivationLimit, [](const at::Tensor& blocks) { return blocks.abs().amax(2); });
}

at::Tensor rounded_as_weights(const at::Tensor& columns) {
  return rounded_in_blocks(columns, int8::kWeightLimit, [](const at::Tensor& blocks) {
    const auto sum_fours = [](const at::Tensor& values) { return values.unflatten(2, {-1, 2, 2, 2}).sum(5).sum(3); };
    // The larger of the positive and the negative values' sums.
    return sum_fours(blocks.abs()).add_(sum_fours(blocks).abs_()).mul_(0.5).amax({2, 3});
  });
}

class PortableKernels final : public Kernels {
 public:
  explicit PortableKernels(at::Device device) : view_{device} {}

  std::unique_ptr<Kernels> another() const override { return std::make_unique<PortableKernels>(view_.device); }

  Allocation allocate(int64_t bytes) override {
    if (view_.device.is_cpu()) return allocate_host(bytes);
    const auto owner =
        std::make_shared<at::Tensor>(at::zeros({bytes}, at::TensorOptions(at::kByte).device(view_.device)));
    return {owner, static_cast<std::byte*>(owner->data_ptr())};
  }

  void zero(Matrix out) override {
    if (out.size() > 0) view_(out).zero_();
  }

  void copy(Matrix in, Matrix out, Write write) override {
    if (out.size() > 0) store(view_(in), out, write);
  }

  void sum(std::span<const Matrix> vectors, float scale, Matrix out, Write write) override {
    if (out.size() == 0) return;
    const at::Tensor total = view_(vectors.front()).to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    for (const Matrix& vector : vectors.subspan(1)) total.add_(view_(vector));
    store(total.mul_(scale), out, write);
  }

  void encode_fp8(Matrix blocks, Matrix packed) override {
    const at::Tensor values = view_.fp32(blocks);
    // The power of two that brings the block's largest value into [128, 256).
    const at::Tensor exponent = values.abs().amax(1, /*keepdim=*/true).view(at::kInt).bitwise_right_shift(23);
    const at::Tensor scale = exponent.clamp(16, 254).sub_(7).bitwise_left_shift(23).view(at::kFloat);
    view_(packed.col_range(0, kFp8BlockWords - 1)).copy_(values.div(scale).to(at::kFloat8_e4m3fn).view(at::kInt));
    view_(packed.col_range(kFp8BlockWords - 1, 1)).copy_(scale.view(at::kInt));
  }

  void decode_fp8(Matrix packed, Matrix blocks) override {
    const at::Tensor codes = view_(packed.col_range(0, kFp8BlockWords - 1)).view(at::kFloat8_e4m3fn);
    view_(blocks).copy_(codes.to(at::kFloat).mul_(view_(packed.col_range(kFp8BlockWords - 1, 1)).view(at::kFloat)));
  }

  void scale_rows(Matrix in, Matrix scales, Matrix out, Write write) override {
    if (out.size() > 0) store(view_.fp32(in).mul(view_(scales)), out, write);
  }

  void gather_rows(Matrix table, int64_t first_id, Matrix ids, Matrix out) override {
    const auto [rows, present] = find_rows(ids, first_id, table);
    view_(out).copy_(view_(table).index_select(0, rows).to(scalar_type(out.type)).where(present, view_(out)));
  }

  void scatter_add_rows(Matrix in, Matrix ids, int64_t first_id, Matrix table) override {
    const auto [rows, present] = find_rows(ids, first_id, table);
    view_(table).index_add_(0, rows, view_(in).to(scalar_type(table.type)).masked_fill(present.logical_not(), 0));
  }

  void matmul(Operand a, Operand b, Matrix out, Write write, float scale) override {
    const at::Tensor left = a.transposed ? view_(a.matrix).t() : view_(a.matrix);
    const at::Tensor right = (b.transposed ? view_(b.matrix).t() : view_(b.matrix)).to(left.scalar_type());
    if (out.type == a.matrix.type) {
      view_(out).addmm_(left, right, write == Write::kAdd ? 1 : 0, scale);
    } else {
      // ATen would round the product to bf16 first.
      view_(out).addmm_(left.to(at::kFloat), right.to(at::kFloat), write == Write::kAdd ? 1 : 0, scale);
    }
  }

  void multiply_by_weight(const WeightProduct& call) override {
    if (call.out.size() == 0) return;
    if (call.int8) {
      const at::Tensor weight = view_.fp32(call.weight.matrix);
      view_(call.out).addmm_(rounded_as_activations(view_(call.in)),
                             rounded_as_weights(call.weight.transposed ? weight : weight.t()).t(),
                             call.write == Write::kAdd ? 1 : 0);
    } else {
      matmul(call.in, call.weight, call.out, call.write, 1);
    }
    for (const ThinProduct& thin : call.additions)
      matmul(thin.a, thin.b, thin.part_of(call.out), Write::kAdd, thin.scale);
  }

  void rms_norm(Matrix in, Matrix weight, float eps, Matrix out) override {
    view_(out).copy_(view_(in).mul(inverse_rms(in, eps)).mul_(view_.fp32(weight)));
  }

  void rms_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                         Matrix grad_weight) override {
    const at::Tensor scale = inverse_rms(in, eps);
    const at::Tensor normed = view_(in).mul(scale);
    const at::Tensor grad_normed = view_(grad_out).mul(view_.fp32(weight));
    const at::Tensor along = grad_normed.mul(normed).mean(1, /*keepdim=*/true);
    view_(grad_in).add_(grad_normed.sub(normed.mul(along)).mul_(scale));
    if (grad_weight) view_(grad_weight).add_(view_(grad_out).mul(normed).sum(0, /*keepdim=*/true));
  }

  void rope(Matrix heads, Matrix angles, bool inverse) override {
    const int64_t half = angles.cols / 2;
    const at::Tensor cos = view_(angles.col_range(0, half)).unsqueeze(1);
    const at::Tensor sin = view_(angles.col_range(half, half)).unsqueeze(1).mul(inverse ? -1 : 1);
    const at::Tensor pairs = view_(heads).unflatten(1, {heads.cols / angles.cols, 2, half});
    const at::Tensor x = pairs.select(2, 0).to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    const at::Tensor y = pairs.select(2, 1).to(at::kFloat);
    pairs.select(2, 0).copy_(x.mul(cos).sub_(y.mul(sin)));
    pairs.select(2, 1).copy_(y.mul(cos).add_(x.mul(sin)));
  }

  void swiglu(Matrix gate_up, Matrix out) override {
    const at::Tensor gate = view_.fp32(gate_up.col_range(0, out.cols));
    view_(out).copy_(gate.sigmoid().mul_(gate).mul_(view_.fp32(gate_up.col_range(out.cols, out.cols))));
  }

  void swiglu_backward(Matrix gate_up, Matrix grad_out, Matrix grad_gate_up) override {
    const int64_t width = grad_out.cols;
    const at::Tensor gate = view_.fp32(gate_up.col_range(0, width));
    const at::Tensor up = view_.fp32(gate_up.col_range(width, width));
    const at::Tensor grad = view_.fp32(grad_out);
    const at::Tensor sigmoid = gate.sigmoid();
    const at::Tensor silu = gate.mul(sigmoid);
    const at::Tensor slope = sigmoid.add(silu).sub_(silu.mul(sigmoid));
    view_(grad_gate_up.col_range(0, width)).copy_(grad.mul(up).mul_(slope));
    view_(grad_gate_up.col_range(width, width)).copy_(grad.mul(silu));
  }

  void attention(const Attention& call) override { blocked_attention(view_, call); }

  void attention_backward(const Attention& call, const AttentionGradients& grads) override {
    blocked_attention_backward(view_, call, grads);
  }

  void softmax_tile(Matrix logits, int64_t first_id, Matrix targets, Matrix state, Matrix others,
                    Matrix running) override {
    const at::Tensor tile = view_(logits);
    const at::Tensor max = view_(state.col_range(kMaxLogit, 1));
    const at::Tensor target_logit = view_(state.col_range(kTargetLogit, 1));
    const at::Tensor is_target =
        at::arange(first_id, first_id + logits.cols, tile.options().dtype(at::kInt)).eq(view_(targets));
    const at::Tensor new_max = max.maximum(tile.amax(1, /*keepdim=*/true));
    const at::Tensor shrink = max.sub(new_max).exp_();
    const at::Tensor exps = tile.sub(new_max).exp_().masked_fill_(is_target, 0);
    const at::Tensor picked = tile.masked_fill(is_target.logical_not(), 0).sum(1, /*keepdim=*/true);

    target_logit.copy_(picked.where(is_target.any(1, /*keepdim=*/true), target_logit));
    view_(state.col_range(kOthersSum, 1)).mul_(shrink).add_(exps.sum(1, /*keepdim=*/true));
    max.copy_(new_max);
    if (others) view_(others).copy_(exps);
    if (running) view_(running).mul_(shrink);
  }

  void sum_squares(Matrix values, ExactSum& sum) override {
    const Matrix blocks = values.shaped(values.size() / kBlockElements, kBlockElements);
    const at::Tensor sums = view_(blocks).to(at::kDouble).square_().sum(1).cpu();
    for (const double term : std::span(sums.const_data_ptr<double>(), blocks.rows)) sum.add(term);
  }

  void adamw(const AdamWTile& tile, const AdamWStep& step) override {
    const at::Tensor grad = view_(tile.grad).mul(step.grad_scale);
    const at::Tensor mean = view_(tile.mean);
    const at::Tensor mean_square = view_(tile.mean_square);
    mean.add_(grad.sub(mean).mul_(step.one_minus_beta1));
    mean_square.mul_(step.beta2).add_(grad.mul(grad).mul_(step.one_minus_beta2));
    const at::Tensor divisor = mean_square.sqrt().mul_(step.root_correction).add_(step.eps);
    view_(tile.weight).mul_(step.decay).sub_(mean.mul(step.step_size).div_(divisor));
    if (tile.rounded) view_(tile.rounded).copy_(view_(tile.weight));
  }

 private:
  void store(const at::Tensor& values, const Matrix& out, Write write) const {
    const at::Tensor destination = view_(out);
    if (write == Write::kAdd) {
      destination.add_(values.to(destination.device()));
    } else {
      destination.copy_(values);
    }
  }

  at::Tensor inverse_rms(const Matrix& in, float eps) const {
    return view_(in).square().mean(1, /*keepdim=*/true).add_(eps).rsqrt_();
  }

  // Each token's row of `table`, and whether it really is there. Masking, unlike selecting, never waits for a device.
  std::pair<at::Tensor, at::Tensor> find_rows(const Matrix& ids, int64_t first_id, const Matrix& table) const {
    const at::Tensor wanted = view_(ids).to(at::kLong).sub_(first_id);
    const at::Tensor rows = wanted.clamp(0, table.rows - 1);
    return {rows.squeeze(1), rows.eq(wanted)};
  }

  TensorViewer view_;
};

}  // namespace
}  // namespace portable

std::unique_ptr<Kernels> make_portable_kernels() { return std::make_unique<portable::PortableKernels>(at::kCPU); }

#ifndef SHARDTUNE_TUNED_KERNELS
std::unique_ptr<Kernels> make_tuned_kernels() { return nullptr; }
#endif

// libtorch, oneDNN and the vector kernels share one OpenMP runtime.
void set_threads(int count) { at::set_num_threads(count); }

void run_kernels_on_this_thread_only() {
  // ATen would otherwise apply the process's setting to this thread at its first parallel loop.
  at::get_num_threads();
#ifdef _OPENMP
  omp_set_num_threads(1);
#endif
}

}  // namespace shardtune::ops
