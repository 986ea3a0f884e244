// Codes, the gradient norm and the optimizers. With offload their operands lie on the host.
#include "ops/gpu/fused/fused_kernels.h"
#include "ops/gpu/kernels/calls.h"

namespace shardtune::ops::gpu {

void FusedKernels::encode_fp8(Matrix blocks, Matrix packed) {
  if (!trusts<kernels::EncodeFp8>()) return StreamKernels::encode_fp8(blocks, packed);
  launch_packs(blocks, kernels::EncodeFp8{blocks, packed});
}

void FusedKernels::decode_fp8(Matrix packed, Matrix blocks) {
  if (!trusts<kernels::Dequantise>()) return StreamKernels::decode_fp8(packed, blocks);
  decode(packed, Code::kFp8, kBlockElements, blocks);
}

void FusedKernels::quantise(Code code, Matrix blocks, Matrix packed) {
  if (blocks.place == Place::kHost || !trusts<kernels::Quantise>())
    return StreamKernels::quantise(code, blocks, packed);
  const Matrix boundaries = matrix_of(on_device(boundaries_of(code)).unsqueeze(0), DType::kF32);
  launch_packs(blocks, kernels::Quantise{blocks, boundaries, packed, code});
}

void FusedKernels::dequantise(Code code, Matrix packed, Matrix blocks) {
  if (blocks.place == Place::kHost || !trusts<kernels::Dequantise>())
    return StreamKernels::dequantise(code, packed, blocks);
  decode(packed, code, group_of(code), blocks);
}

void FusedKernels::decode(Matrix packed, Code code, int64_t group, Matrix blocks) {
  using kernels::Dequantise;
  const Matrix levels = matrix_of(on_device(levels_of(code)).unsqueeze(0), DType::kF32);
  launch_threads(ceil_div(blocks.rows, Dequantise::kPacksEach) * kernels::kWarp,
                 Dequantise{packed, levels, blocks, static_cast<int>(bits_of(code)), static_cast<int>(group),
                            /*has_byte_scales=*/code == Code::kMxfp4});
}

void FusedKernels::multiply_by_codes(const WeightMatmul& call, const CodedWeight& weight) {
  using kernels::Nf4Matmul;
  // Each band of rows decodes the weight again, so more of them would cost more than decoding it for cuBLAS does.
  constexpr int64_t kMostBands = 2;
  const Matrix& out = call.out;
  const int64_t bands = ceil_div(out.rows, Nf4Matmul::kRows);
  if (bands > kMostBands || !can_read_nf4(call, weight) || !trusts<Nf4Matmul>())
    return StreamKernels::multiply_by_codes(call, weight);
  const Matrix levels = matrix_of(on_device(levels_of(weight.code)).unsqueeze(0), DType::kF32);
  launch_threads(bands * out.cols * kernels::kWarp,
                 Nf4Matmul{call.in, weight.words, levels, base_of(out, call.write), out});
  for (const ThinMatmul& thin : call.additions) matmul(thin.a, thin.b, thin.part_of(out), Write::kAdd, thin.scale);
}

void FusedKernels::sum_squares(Matrix values, ExactSum& sum) {
  using kernels::SumSquares;
  if (values.place == Place::kHost || !trusts<SumSquares>()) return StreamKernels::sum_squares(values, sum);
  const Matrix blocks = values.shaped(values.size() / kBlockElements, kBlockElements);
  launch_blocks(ceil_div(blocks.rows, SumSquares::kBlocksEach),
                SumSquares{blocks, matrix_of(bins_of(sum).view(at::kInt), DType::kI32)});
}

void FusedKernels::adamw(const AdamWTile& tile, const AdamWStep& step) {
  if (tile.weight.place == Place::kHost || !trusts<kernels::AdamW>()) return StreamKernels::adamw(tile, step);
  launch_packs(tile.weight, kernels::AdamW{tile, step});
}

void FusedKernels::sgd(const SgdTile& tile, const SgdStep& step) {
  if (tile.weight.place == Place::kHost || !trusts<kernels::Sgd>()) return StreamKernels::sgd(tile, step);
  launch_packs(tile.weight, kernels::Sgd{tile, step});
}

}  // namespace shardtune::ops::gpu
