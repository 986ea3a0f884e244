#include "optim/muon.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace shardtune::optim {
namespace {

using ops::Matrix;
using ops::Write;
using Room = shard::MatrixSteps::Room;

// Each Newton-Schulz step takes a singular value s to a s + b s^3 + c s^5.
constexpr double kLinearTerm = 3.4445;
constexpr double kCubicTerm = -4.775;
constexpr double kQuinticTerm = 2.0315;
constexpr int kNewtonSchulzSteps = 5;
constexpr double kLeastNorm = 1e-7;

void scale_vector(ops::Kernels& kernels, const Matrix& in, double scale, const Matrix& out,
                  Write write = Write::kOverwrite) {
  const Matrix vector = in.flat();
  kernels.sum(std::span(&vector, 1), static_cast<float>(scale), out.flat(), write);
}

// momentum = m momentum + (1 - m) grad, and then grad = that, or with Nesterov's form (1 - m) grad + m momentum.
void apply_momentum(const OptimizerOptions& options, float grad_scale, ops::Kernels& kernels, const Matrix& grad,
                    const Matrix& momentum) {
  const double kept = options.momentum_factor();
  scale_vector(kernels, grad, (1 - kept) * grad_scale, grad);
  if (!momentum) return;
  scale_vector(kernels, momentum, kept, momentum);
  kernels.copy(grad, momentum, Write::kAdd);
  if (options.is_nesterov()) return scale_vector(kernels, momentum, kept, grad, Write::kAdd);
  kernels.copy(momentum, grad);
}

// The Frobenius norms, for which the host waits only once.
std::vector<double> norms_of(std::span<const Matrix> matrices, const Matrix& spare, ops::Kernels& kernels) {
  int64_t rows = 0;
  for (const Matrix& matrix : matrices) {
    kernels.row_norms(matrix, spare.col_range(rows, matrix.rows).shaped(matrix.rows, 1));
    rows += matrix.rows;
  }
  std::vector<float> lengths(rows);
  kernels.copy(spare.col_range(0, rows), ops::host_matrix(std::span(lengths)));
  std::vector<double> norms;
  for (int64_t first = 0; const Matrix& matrix : matrices) {
    double squares = 0;
    for (const double length : std::span(lengths).subspan(first, matrix.rows)) squares += length * length;
    norms.push_back(std::sqrt(squares));
    first += matrix.rows;
  }
  return norms;
}

double rate_factor(RateAdjustment adjustment, const Matrix& matrix) {
  const auto rows = static_cast<double>(matrix.rows);
  const auto cols = static_cast<double>(matrix.cols);
  switch (adjustment) {
    case RateAdjustment::kOriginal:
      return std::sqrt(std::max(1.0, rows / cols));
    case RateAdjustment::kSpectralUnclamped:
      return std::sqrt(rows / cols);
    case RateAdjustment::kMatchRmsAdamW:
      break;
  }
  return 0.2 * std::sqrt(std::max(rows, cols));
}

// matrix = factor * X, after five steps from X = matrix / norm of
//   G = X X^T,  X = a X + (b G + c G^2) X,
// or of the mirror image of that for a tall matrix, so that G is the smaller square. The steps are in the compute type.
// They keep x = X / scale and p = (b G + c G^2) / b, so that each matmul adds to an exact copy and rounds only once.
void orthogonalise(const Matrix& matrix, double norm, double factor, const Room& room, ops::Kernels& kernels) {
  const bool is_tall = matrix.rows > matrix.cols;
  const int64_t side = std::min(matrix.rows, matrix.cols);
  const ops::DType type = room.squares.type;
  const Matrix gram = room.squares.row_range(0, 1).shaped(side, side);
  const Matrix p = room.squares.row_range(1, 1).shaped(side, side);
  const auto like_matrix = [&](const Matrix& memory) {
    return shard::as_vector(memory, type, matrix.size()).shaped(matrix.rows, matrix.cols);
  };
  // In 16 bits `spare` holds both.
  const int64_t half = room.spare.cols / 2;
  Matrix x = type == ops::DType::kF32 ? matrix : like_matrix(room.spare.col_range(half, half));
  Matrix next = like_matrix(room.spare);

  scale_vector(kernels, matrix, 1 / std::max(norm, kLeastNorm), x);
  double scale = 1;
  for (int step = 0; step < kNewtonSchulzSteps; ++step) {
    kernels.matmul({x, is_tall}, {x, !is_tall}, gram, Write::kOverwrite, static_cast<float>(scale * scale));
    kernels.copy(gram, p);
    kernels.matmul(gram, gram, p, Write::kAdd, static_cast<float>(kQuinticTerm / kCubicTerm));
    kernels.copy(x, next);
    kernels.matmul(is_tall ? x : p, is_tall ? p : x, next, Write::kAdd, static_cast<float>(kCubicTerm / kLinearTerm));
    scale *= kLinearTerm;
    std::swap(x, next);
  }
  scale_vector(kernels, x, scale * factor, matrix);
}

}  // namespace

void orthogonalise_gradients(const OptimizerOptions& options, float grad_scale, ops::Kernels& kernels,
                             shard::ShardedStore& store) {
  const auto on_shard = [&](const Matrix& grad, const Matrix& momentum) {
    apply_momentum(options, grad_scale, kernels, grad, momentum);
  };
  const auto on_whole = [&](std::span<const Matrix> matrices, const Room& room) {
    const std::vector<double> norms = norms_of(matrices, room.spare, kernels);
    for (size_t i = 0; i < matrices.size(); ++i)
      orthogonalise(matrices[i], norms[i], rate_factor(options.adjust_lr, matrices[i]), room, kernels);
  };
  store.change_matrix_gradients({on_shard, on_whole});
}

}  // namespace shardtune::optim
