#include "ops/gpu/fused/kernel_cases.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/quantity.h"
#include "ops/gpu/kernels/calls.h"
#include "ops/gpu/library/library_cases.h"

namespace shardtune::ops::gpu {
namespace cases {
namespace {

constexpr std::array kWrites = {Write::kOverwrite, Write::kAdd};
constexpr int64_t kWords = int64_t{1} << 32;
constexpr int64_t kHeads = 3;
constexpr TrialShape kWiderThanRegisters{.rows = 1, .cols = 8211, .type = DType::kBF16};
constexpr TrialShape kSummedInParts{.rows = 1300, .cols = 5};

Draw draw(Trial& t) { return {t.integers(t.rows, 1, 0, kWords), 5}; }

void copies(Trial& t) {
  t.tolerance = 0;
  t.kernels.copy(t.fp32(), t.normal(t.rows, t.cols, DType::kBF16));
  t.kernels.copy(t.normal(t.rows, t.cols, DType::kF16), t.activations());
  t.kernels.copy(t.fp32(), t.normal(t.rows, t.cols, DType::kF16));
  t.kernels.copy(t.activations(), t.fp32(), Write::kAdd);
}

void transposes(Trial& t) {
  t.tolerance = 0;
  t.kernels.transpose(t.activations(), t.normal(t.cols, t.rows));
}

void sums(Trial& t) {
  const std::array terms = {t.fp32(), t.activations(), t.activations()};
  t.kernels.sum(terms, 0.3F, t.activations(), Write::kAdd);
  t.kernels.sum(terms, 0.3F, terms[0], Write::kOverwrite);
}

void scales(Trial& t) {
  const Matrix in = t.activations();
  t.kernels.scale_columns(in, t.normal(1, t.cols), t.fp32(), Write::kAdd);
  t.kernels.scale_rows(in, t.normal(t.rows, 1), in);
}

void divisions(Trial& t) {
  for (const Write write : kWrites)
    t.kernels.divide(t.normal(1, t.cols, t.type), t.uniform(1, t.cols, 0.5F, 2), t.normal(1, t.cols), write);
}

void dropouts(Trial& t) {
  const Matrix in = t.activations();
  const Draw numbers = draw(t);
  t.kernels.dropout(in, numbers, 0.3F, t.fp32(), Write::kAdd);
  t.kernels.dropout(in, numbers, 0.1F, in, Write::kOverwrite);
}

void noises(Trial& t) { t.kernels.add_noise(draw(t), t.normal(t.rows, 1), t.fp32()); }

void gathers(Trial& t) {
  t.tolerance = 0;
  const Matrix ids = t.integers(t.rows, 1, 9, 16);
  t.kernels.gather_rows(t.normal(5, t.cols, t.type), 10, ids, t.fp32());
  t.kernels.gather_rows(t.integers(5, 1, 0, kWords), 10, ids, t.integers(t.rows, 1, 0, kWords));
}

// With more tokens than a warp has lanes, and few ids.
void scatters(Trial& t) {
  const int64_t tokens = t.rows + 40;
  t.kernels.scatter_add_rows(t.normal(tokens, ceil_div(t.cols, 8), t.type), t.integers(tokens, 1, 9, 20), 10,
                             t.normal(8, ceil_div(t.cols, 8)));
}

void row_dots(Trial& t) {
  t.kernels.row_dots(t.activations(), t.activations(), t.normal(t.rows, 1));
  t.kernels.row_norms(t.fp32(), t.normal(t.rows, 1));
}

void column_dots(Trial& t) {
  for (const Write write : kWrites) t.kernels.column_dots(t.activations(), t.activations(), t.normal(1, t.cols), write);
}

void norms(Trial& t) {
  const Matrix in = t.uniform(t.rows, t.cols, -1, 3);
  const Matrix weight = t.normal(1, t.cols, t.type);
  t.kernels.rms_norm(in, weight, 0.1F, t.activations());
  t.kernels.layer_norm(in, weight, t.normal(1, t.cols, t.type), 0.1F, t.activations());
}

void norms_backward(Trial& t) {
  const Matrix in = t.uniform(t.rows, t.cols, -1, 3);
  const Matrix weight = t.uniform(1, t.cols, 0.5F, 2);
  const Matrix grad = t.uniform(t.rows, t.cols, -1, 2);
  t.kernels.rms_norm_backward(in, t.normal(1, t.cols, t.type), 0.1F, grad, t.fp32(), {});
  t.kernels.rms_norm_backward(in, weight, 0.1F, grad, t.fp32(), t.normal(1, t.cols));
  t.kernels.layer_norm_backward(in, weight, 0.1F, grad, t.fp32(), t.normal(1, t.cols), t.normal(1, t.cols));
}

constexpr std::array kGates = {Gate::kSilu, Gate::kTanhGelu, Gate::kSigmoid, Gate::kIdentity, Gate::kSquaredRelu};

// The kinds that models use without a value have none.
Gating gating(Trial& t, Gate kind) {
  const bool has_value = kind != Gate::kSigmoid && kind != Gate::kSquaredRelu;
  return Gating::of_halves(t.normal(t.rows, has_value ? 2 * t.cols : t.cols, t.type, 3), t.cols);
}

void gates(Trial& t) {
  for (const Gate kind : kGates) {
    const Gating in = gating(t, kind);
    t.kernels.gate(in, kind == Gate::kIdentity ? in.value : t.activations(), kind);
  }
}

void gates_backward(Trial& t) {
  for (const Gate kind : kGates) {
    const Gating grads = gating(t, kind);
    t.kernels.gate_backward(gating(t, kind), kind == Gate::kSilu ? grads.value : t.activations(), grads, kind);
  }
}

constexpr ClampedGate kClamp{.alpha = 1.7F, .limit = 1.25F};

void clamped_gates(Trial& t) { t.kernels.clamped_gate(t.normal(t.rows, 2 * t.cols, t.type), t.activations(), kClamp); }

void clamped_gates_backward(Trial& t) {
  t.kernels.clamped_gate_backward(t.normal(t.rows, 2 * t.cols, t.type), t.activations(),
                                  t.normal(t.rows, 2 * t.cols, t.type), kClamp);
}

// A head's width, which is whole packs if the trial's rows are.
int64_t head_width(const Trial& t) { return t.cols % kernels::kPack == 0 ? 64 : t.cols % 32; }

void ropes(Trial& t) {
  const int64_t width = 2 * head_width(t);
  t.kernels.rope(t.normal(t.rows, kHeads * width, t.type), t.normal(t.rows, width), /*inverse=*/false);
  t.kernels.rope(t.normal(t.rows, kHeads * (width + 8), t.type), t.normal(t.rows, width), /*inverse=*/true, width + 8);
}

void head_copies(Trial& t) {
  const int64_t width = head_width(t);
  const auto heads = [&](int64_t first, int64_t pitch, int64_t step) {
    return HeadParts{t.normal(t.rows, first + kHeads * 2 * width, t.type), first, pitch, step};
  };
  t.kernels.copy_heads(heads(8, 2 * width, 1), heads(0, width, 1), kHeads, width);
  t.kernels.copy_heads(heads(1, 0, 2), heads(0, 2 * width, 1), kHeads, width);
  t.kernels.copy_heads(heads(0, width, 1), heads(1, 0, 2), kHeads, width);
}

Attention attended(Trial& t) {
  return {.out = t.normal(t.rows, kHeads * head_width(t), t.type),
          .log_sum_exp = t.normal(t.rows, kHeads),
          .head_dim = head_width(t)};
}

void sinks(Trial& t) { t.kernels.attention_sinks(attended(t), t.normal(1, kHeads, t.type)); }

void sinks_backward(Trial& t) {
  t.kernels.attention_sinks_backward(attended(t), t.normal(1, kHeads, t.type),
                                     t.normal(t.rows, kHeads * head_width(t), t.type), t.normal(1, kHeads));
}

// Mixtral's way, or DeepSeek's with every option.
Routing routing(Trial& t, bool is_grouped) {
  const int64_t experts = 4 * (t.cols % 61 + 3);
  Routing call{.logits = t.normal(t.rows, experts), .weights = t.normal(t.rows, 5)};
  call.chosen = t.generated(t.rows, 5, DType::kI32, [=](const RandomStream&, int64_t row, int64_t col) {
    return std::bit_cast<float>(static_cast<int32_t>((7 * row + 2 * col) % experts));
  });
  call.rule.renormalises = is_grouped || t.rows % 2 == 0;
  if (!is_grouped) return call;
  call.rule = {RoutingRule::Score::kSigmoid, 0.7F, 4, 2, 2, true, 0.01F, 2.5F};
  call.choice_bias = t.normal(1, experts, DType::kF32, 0.1F);
  call.expert_scales = t.normal(1, experts);
  return call;
}

void routes(Trial& t) {
  for (const bool is_grouped : {false, true}) {
    Routing call = routing(t, is_grouped);
    call.shares = t.uniform(1, call.logits.cols, 0, 0.1F);
    t.kernels.route(call);
  }
}

void routes_backward(Trial& t) {
  for (const bool is_grouped : {false, true}) {
    const Routing call = routing(t, is_grouped);
    const int64_t experts = call.logits.cols;
    t.kernels.route_backward(call, {t.normal(t.rows, call.chosen.cols), t.normal(1, experts), t.normal(t.rows, experts),
                                    is_grouped ? t.normal(1, experts) : Matrix()});
  }
}

void soft_caps(Trial& t) { t.kernels.soft_cap(t.normal(t.rows, t.cols, DType::kF32, 5), 3); }
void soft_caps_backward(Trial& t) { t.kernels.soft_cap_backward(t.uniform(t.rows, t.cols, -3, 3), 3, t.activations()); }

void softmax_tiles(Trial& t) {
  const Matrix state =
      t.generated(t.rows, kSoftmaxStateSize, DType::kF32,
                  [](const RandomStream&, int64_t, int64_t col) { return col == kMaxLogit ? -INFINITY : 0; });
  const Matrix targets = t.integers(t.rows, 1, 0, 2 * t.cols);
  const Matrix running = t.normal(t.rows, 24);
  t.kernels.softmax_tile(t.normal(t.rows, t.cols, DType::kF32, 3), 0, targets, state, {}, {});
  t.kernels.softmax_tile(t.normal(t.rows, t.cols, DType::kF32, 3), t.cols, targets, state, t.activations(), running);
}

void finished_softmaxes(Trial& t) {
  const auto column = [&] { return t.normal(t.rows, 1); };
  const Matrix state = t.uniform(t.rows, kSoftmaxStateSize, 0.1F, 3);
  t.kernels.softmax_log_probs(state, column());
  t.kernels.softmax_scales({state, column(), {}, column(), column(), 4});
  t.kernels.softmax_scales({state, column(), column(), column()});
}

void drawn_tokens(Trial& t) {
  std::vector<RowSampling> rows;
  rows.reserve(t.rows);
  for (int64_t row = 0; row < t.rows; ++row)
    rows.push_back({.inverse_temperature = 0.7F, .is_greedy = row % 3 == 1, .key = RandomStream(0).bits(row)});
  t.kernels.sample_tokens(t.normal(t.rows, t.cols, DType::kF32, 3), rows, t.normal(t.rows, kSampledSize));
}

// Blocks whose sizes are decades apart, and one of zeros.
Matrix blocks(Trial& t, DType type, bool is_signed = true) {
  return t.generated(t.rows, kBlockElements, type, [=](const RandomStream& random, int64_t row, int64_t) {
    const float value = std::ldexp(random.normal(0), static_cast<int>(row % 5 * 4 - random.bits(9) % 16));
    return row == 1 ? 0 : is_signed ? value : std::abs(value);
  });
}

void fp8_encodings(Trial& t) {
  t.kernels.encode_fp8(blocks(t, DType::kBF16), t.integers(t.rows, kFp8BlockWords, 0, 1));
}

void quantisings(Trial& t) {
  for (const Code code : {Code::kNf4, Code::kSigned8, Code::kUnsigned8})
    t.kernels.quantise(code, blocks(t, DType::kF32, code != Code::kUnsigned8),
                       t.integers(t.rows, block_words(code), 0, 1));
}

// Any codes, and then `scales` words of powers of two: as floats, or as bytes.
Matrix packed_blocks(Trial& t, int64_t count, int64_t codes, int64_t scales, bool in_bytes) {
  return t.generated(count, codes + scales, DType::kI32, [=](const RandomStream& random, int64_t, int64_t col) {
    const auto bits = static_cast<uint32_t>(random.bits(0));
    if (col >= codes && !in_bytes) return std::ldexp(1.0F, static_cast<int>(bits % 8));
    return std::bit_cast<float>(col < codes ? bits : (bits & 0x07070707) + 0x7c7c7c7c);
  });
}

void dequantisings(Trial& t) {
  t.tolerance = 0;
  for (const Code code : {Code::kNf4, Code::kSigned8, Code::kUnsigned8, Code::kFp8, Code::kMxfp4}) {
    t.kernels.dequantise(code, packed_blocks(t, t.rows, code_words(code), scale_words(code), code == Code::kMxfp4),
                         t.normal(t.rows, kBlockElements, t.type));
  }
  t.kernels.decode_fp8(packed_blocks(t, t.rows, kFp8BlockWords - 1, 1, false),
                       t.normal(t.rows, kBlockElements, DType::kBF16));
}

void nf4_matmuls(Trial& t) {
  constexpr int64_t kOutputs = 4;
  const int64_t rows = std::min<int64_t>(t.rows, 7);
  const int64_t inputs = round_up(t.cols, group_of(Code::kNf4));
  const CodedWeight weight{packed_blocks(t, kOutputs * inputs / kBlockElements, code_words(Code::kNf4),
                                         scale_words(Code::kNf4), /*in_bytes=*/false)};
  // Only the portable form writes here.
  const Allocation memory = t.kernels.allocate(kOutputs * inputs * bytes_of(t.type));
  const Operand room = transposed({memory.get(), t.type, Place::kDevice, kOutputs, inputs, inputs});
  const Matrix in = t.normal(rows, inputs, t.type);
  t.kernels.multiply_by_codes({in, room, t.normal(rows, kOutputs, t.type)}, weight);
  t.kernels.multiply_by_codes({in, room, t.normal(rows, kOutputs), Write::kAdd}, weight);
  t.kernels.finish();
}

void squares(Trial& t) {
  ExactSum sum;
  t.kernels.sum_squares(t.normal(1, std::min<int64_t>(t.rows * 23, 300) * kBlockElements), sum);
  t.kernels.finish();
  t.note(sum.value());
}

// The steps are large, so that a wrong one shows beside the weights.
void adamw_steps(Trial& t) {
  const auto vector = [&](DType type = DType::kF32) { return t.normal(1, t.cols, type); };
  AdamWStep step{0.7F, 0.9F, 0.1F, 0.95F, 0.05F, 0.5F, 1.3F, 0.01F};
  t.kernels.adamw({vector(), vector(), vector(), t.uniform(1, t.cols, 0, 2), vector(DType::kBF16)}, step);
  step.l2 = 0.2F;
  t.kernels.adamw({vector(), vector(), vector(), t.uniform(1, t.cols, 0, 2)}, step);
}

void sgd_steps(Trial& t) {
  const auto vector = [&](DType type = DType::kF32) { return t.normal(1, t.cols, type); };
  t.kernels.sgd({vector(), vector()}, {.grad_scale = 0.7F, .rate = 0.5F});
  for (const bool nesterov : {false, true})
    t.kernels.sgd({vector(), vector(), vector(), vector(DType::kBF16)}, {0.7F, 0.2F, 0.9F, nesterov, 0.5F});
}

}  // namespace
}  // namespace cases

std::vector<KernelCase> kernel_cases() {
  using namespace cases;
  std::vector<KernelCase> all = {
      {{kernels::Copy::kName}, copies},
      {{kernels::Transpose::kName}, transposes},
      {{kernels::Sum::kName}, sums},
      {{kernels::Scale::kName}, scales},
      {{kernels::Divide::kName}, divisions},
      {{kernels::Dropout::kName}, dropouts},
      {{kernels::AddNoise::kName}, noises},
      {{kernels::GatherRows::kName}, gathers},
      {{kernels::ScatterAddRows::kName, kernels::LinkRows::kName}, scatters},
      {{kernels::RowDots::kName}, row_dots},
      {{kernels::ColumnDots::kName}, column_dots, {kSummedInParts}},
      {{kernels::Norm::kName}, norms, {kWiderThanRegisters}},
      {{kernels::NormBackward::kName}, norms_backward, {kWiderThanRegisters}},
      {{kernels::Activate::kName}, gates},
      {{kernels::ActivateBackward::kName}, gates_backward},
      {{kernels::ActivateClamped::kName}, clamped_gates},
      {{kernels::ActivateClampedBackward::kName}, clamped_gates_backward},
      {{kernels::Rope::kName}, ropes},
      {{kernels::CopyHeads::kName}, head_copies},
      {{kernels::Sinks::kName}, sinks},
      {{kernels::SinksBackward::kName}, sinks_backward},
      {{kernels::Route::kName}, routes},
      {{kernels::RouteBackward::kName}, routes_backward},
      {{kernels::SoftCap::kName}, soft_caps},
      {{kernels::SoftCapBackward::kName}, soft_caps_backward},
      {{kernels::SoftmaxTile::kName}, softmax_tiles, {kWiderThanRegisters}},
      {{kernels::FinishSoftmax::kName}, finished_softmaxes},
      {{kernels::SampleTokens::kName}, drawn_tokens, {kWiderThanRegisters}},
      {{kernels::EncodeFp8::kName}, fp8_encodings},
      {{kernels::Quantise::kName}, quantisings},
      {{kernels::Dequantise::kName}, dequantisings},
      {{kernels::Nf4Matmul::kName}, nf4_matmuls},
      {{kernels::SumSquares::kName}, squares},
      {{kernels::AdamW::kName}, adamw_steps},
      {{kernels::Sgd::kName}, sgd_steps},
  };
  std::ranges::move(library_cases(), std::back_inserter(all));
  return all;
}

}  // namespace shardtune::ops::gpu
