#include "model/blocks/recurrent_mixers.h"

#include <numeric>

namespace shardtune::model {

using ops::Matrix;
using ops::Write;

RecurrentMixer::RecurrentMixer(const RecurrentSettings& settings, Buffer::Type out_type, bool values_first)
    : Mixer(settings.out.outputs(), settings.residual),
      in_(declare_linear(settings.in)),
      projected_(reserve(Buffer::Use::kSaved, outputs_of(settings.in))),
      scanned_(reserve(Buffer::Use::kSaved, settings.value_width(), out_type)),
      grad_projected_(reserve(Buffer::Use::kBackwardScratch, outputs_of(settings.in))),
      settings_(settings),
      values_first_(values_first),
      convolution_(*this, settings.convolution, /*silu=*/true),
      log_decay_(declare_weight(settings.log_decay)),
      rate_bias_(declare_weight(settings.rate_bias)),
      skip_(declare_weight(settings.skip)),
      convolved_(reserve(Buffer::Use::kScratch, settings.convolved_width())),
      grad_convolved_(reserve(Buffer::Use::kBackwardScratch, settings.convolved_width())),
      state_(reserve(Buffer::Use::kTextState, settings.key_dim * settings.value_width(), Buffer::Type::kFp32)) {
  declare_output(settings.out);
}

// The tuned kernel keeps one head's state for every 32 tokens. On a GPU autograd keeps every head's for every 64 a few
// times over, with the scores and operands of each chunk, and with up to a quarter more tokens that fill the chunks.
// A scan unfolds fewer rows than the convolution before it.
Cost RecurrentMixer::cost(int64_t tokens) const {
  constexpr int64_t kFloat = bytes_of(ops::DType::kF32);
  const int64_t state = settings_.key_dim * settings_.value_dim;
  const int64_t in_autograd =
      (7 * state / 64 + int64_t{8} * 64 + 10 * (settings_.key_dim + settings_.value_dim)) * 5 / 4;
  return {.cpu_scratch_per_thread = (state / 32 + settings_.value_dim) * tokens * kFloat,
          .gpu_scratch = settings_.value_heads * in_autograd * tokens * kFloat,
          .gpu_scratch_for_branches = convolution_.unfolding_bytes(tokens)};
}

std::array<Matrix, 3> RecurrentMixer::query_key_value(const Matrix& convolved) const {
  const int64_t keys = settings_.key_width();
  const int64_t values = settings_.value_width();
  if (values_first_)
    return {convolved.col_range(values + keys, keys), convolved.col_range(values, keys),
            convolved.col_range(0, values)};
  return {convolved.col_range(0, keys), convolved.col_range(keys, keys), convolved.col_range(2 * keys, values)};
}

ops::Recurrence RecurrentMixer::kernel_call(const BlockCall& call, const Projections& in) const {
  const auto [query, key, value] = query_key_value(call.buffer(convolved_));
  return {.query = query,
          .key = key,
          .value = value,
          .rate = in.rate,
          .strength = in.strength,
          .log_decay = call.weight(log_decay_).weight,
          .rate_bias = call.weight(rate_bias_).weight,
          .skip = call.weight(skip_).weight,
          .out = call.buffer(scanned_),
          .key_dim = settings_.key_dim,
          .lowest_rate = settings_.lowest_rate,
          .highest_rate = settings_.highest_rate,
          .segments = call.segments,
          .states = call.buffer(state_)};
}

void RecurrentMixer::scan(const BlockCall& call, const Projections& in) const {
  convolution_.forward(call, in.unconvolved, call.buffer(convolved_));
  call.kernels().recurrence(kernel_call(call, in));
}

void RecurrentMixer::scan_backward(const BlockCall& call, const Projections& in, const Matrix& grad_out,
                                   const Projections& grads) const {
  convolution_.forward(call, in.unconvolved, call.buffer(convolved_));
  const auto [query, key, value] = query_key_value(call.buffer(grad_convolved_));
  const auto of = [&](WeightId id) { return call.gradient_to_add_to(call.weight(id)); };
  call.kernels().recurrence_backward(kernel_call(call, in), {grad_out, query, key, value, grads.rate, grads.strength,
                                                             of(log_decay_), of(rate_bias_), of(skip_)});
  convolution_.backward(call, in.unconvolved, call.buffer(grad_convolved_), grads.unconvolved);
}

GatedDeltaNet::GatedDeltaNet(const RecurrentSettings& settings, bool by_key_head)
    : RecurrentMixer(settings, Buffer::Type::kFp32, /*values_first=*/false),
      norm_(declare_norm(settings.norm)),
      by_key_head_(by_key_head ? reserve(Buffer::Use::kScratch, outputs_of(settings.in)) : BufferId()),
      normed_(reserve(Buffer::Use::kScratch, settings.value_width())),
      gated_(reserve(Buffer::Use::kScratch, settings.value_width())),
      grad_normed_(reserve(Buffer::Use::kBackwardScratch, settings.value_width(), Buffer::Type::kFp32)),
      grad_scanned_(reserve(Buffer::Use::kBackwardScratch, settings.value_width(), Buffer::Type::kFp32)) {}

GatedDeltaNet::Projections GatedDeltaNet::split(const Matrix& all) const {
  const int64_t convolved = settings().convolved_width();
  const int64_t heads = settings().value_heads;
  return {.unconvolved = all.col_range(0, convolved),
          .gate = all.col_range(convolved, settings().value_width()),
          .rate = all.col_range(all.cols - heads, heads),
          .strength = all.col_range(all.cols - 2 * heads, heads)};
}

// From the projections by key head to `apart`, or back.
void GatedDeltaNet::regroup(const BlockCall& call, const Matrix& apart, bool backward) const {
  const int64_t key_heads = settings().key_heads;
  const int64_t keys = settings().key_dim;
  const int64_t values = settings().value_width() / key_heads;
  const int64_t gates = settings().value_heads / key_heads;
  int64_t column = 0;
  for (const std::vector<int64_t>& widths : {std::vector{keys, keys, values, values}, std::vector{gates, gates}}) {
    ops::HeadParts from{call.buffer(by_key_head_), column, std::reduce(widths.begin(), widths.end())};
    for (const int64_t width : widths) {
      const ops::HeadParts to{apart, column, width};
      call.kernels().copy_heads(backward ? to : from, backward ? from : to, key_heads, width);
      from.first += width;
      column += key_heads * width;
    }
  }
}

void GatedDeltaNet::mix(const BlockCall& call) const {
  project_input(call, in_, call.buffer(by_key_head_ ? by_key_head_ : projected_));
  if (by_key_head_) regroup(call, call.buffer(projected_), /*backward=*/false);
  scan(call, split(call.buffer(projected_)));
}

Matrix GatedDeltaNet::mixed(const BlockCall& call) const {
  call.norm(norm_).forward(as_rows_of(call.buffer(scanned_), norm_.width),
                           as_rows_of(call.buffer(normed_), norm_.width));
  call.kernels().gate({split(call.buffer(projected_)).gate, call.buffer(normed_)}, call.buffer(gated_),
                      ops::Gate::kSilu);
  return call.buffer(gated_);
}

void GatedDeltaNet::mix_backward(const BlockCall& call, const Matrix& grad_mixed, const Matrix& grad_in) const {
  ops::Kernels& kernels = call.kernels();
  const Projections in = split(call.buffer(projected_));
  const Projections grads = split(call.buffer(grad_projected_));
  const auto by_head = [&](BufferId id) { return as_rows_of(call.buffer(id), norm_.width); };
  kernels.gate_backward({in.gate, call.buffer(normed_)}, grad_mixed, {grads.gate, grad_mixed}, ops::Gate::kSilu);
  kernels.copy(grad_mixed, call.buffer(grad_normed_));
  kernels.zero(call.buffer(grad_scanned_));
  call.norm(norm_).backward(by_head(scanned_), by_head(grad_normed_), by_head(grad_scanned_), call.grad_write);
  scan_backward(call, in, call.buffer(grad_scanned_), grads);
  if (by_key_head_) regroup(call, call.buffer(grad_projected_), /*backward=*/true);
  input_backward(call, in_, call.buffer(by_key_head_ ? by_key_head_ : grad_projected_), grad_in);
}

Mamba2::Mamba2(const RecurrentSettings& settings)
    : RecurrentMixer(settings, Buffer::Type::kCompute, /*values_first=*/true),
      norm_(declare_norm(NormModule{
          {}, settings.value_width() / settings.key_heads, settings.norm.eps, NormModule::Kind::kRmsWithoutGains})),
      gains_(declare_weight(Module::vector(settings.norm.name, settings.value_width(), 1, Module::Holder::kModule))),
      gated_(reserve(Buffer::Use::kScratch, settings.value_width(), Buffer::Type::kFp32)),
      normed_(reserve(Buffer::Use::kScratch, settings.value_width(), Buffer::Type::kFp32)),
      result_(reserve(Buffer::Use::kScratch, settings.value_width())),
      grad_gated_(reserve(Buffer::Use::kBackwardScratch, settings.value_width(), Buffer::Type::kFp32)) {}

Mamba2::Projections Mamba2::split(const Matrix& all) const {
  const int64_t values = settings().value_width();
  const int64_t heads = settings().value_heads;
  return {.unconvolved = all.col_range(values, settings().convolved_width()),
          .gate = all.col_range(0, values),
          .rate = all.col_range(all.cols - heads, heads)};
}

void Mamba2::mix(const BlockCall& call) const {
  project_input(call, in_, call.buffer(projected_));
  scan(call, split(call.buffer(projected_)));
}

Matrix Mamba2::mixed(const BlockCall& call) const {
  ops::Kernels& kernels = call.kernels();
  const Matrix result = call.buffer(result_);
  kernels.gate({split(call.buffer(projected_)).gate, call.buffer(scanned_)}, result, ops::Gate::kSilu);
  kernels.copy(result, call.buffer(gated_));
  call.norm(norm_).forward(as_rows_of(call.buffer(gated_), norm_.width), as_rows_of(call.buffer(normed_), norm_.width));
  kernels.scale_columns(call.buffer(normed_), call.weight(gains_).weight, result);
  return result;
}

void Mamba2::mix_backward(const BlockCall& call, const Matrix& grad_mixed, const Matrix& grad_in) const {
  ops::Kernels& kernels = call.kernels();
  const Projections in = split(call.buffer(projected_));
  const Projections grads = split(call.buffer(grad_projected_));
  const auto by_group = [&](BufferId id) { return as_rows_of(call.buffer(id), norm_.width); };
  const unit::ParameterView& gains = call.weight(gains_);
  if (gains.grad) kernels.column_dots(grad_mixed, call.buffer(normed_), gains.grad, call.grad_write);
  kernels.scale_columns(grad_mixed, gains.weight, call.buffer(normed_));
  kernels.zero(call.buffer(grad_gated_));
  call.norm(norm_).backward(by_group(gated_), by_group(normed_), by_group(grad_gated_), call.grad_write);
  kernels.copy(call.buffer(grad_gated_), grad_mixed);
  kernels.gate_backward({in.gate, call.buffer(scanned_)}, grad_mixed, {grads.gate, grad_mixed}, ops::Gate::kSilu);
  scan_backward(call, in, grad_mixed, grads);
  input_backward(call, in_, call.buffer(grad_projected_), grad_in);
}

}  // namespace shardtune::model
