#include "plan/timing/kernel_trials.h"

#include <algorithm>

#include "base/random.h"
#include "launch/free_space.h"
#include "ops/int8.h"
#include "plan/timing/pass_work.h"

namespace shardtune::timing {
namespace {

using ops::DType;
using ops::Matrix;
using ops::Place;
using ops::transposed;
using ops::Write;

// A model's weights and state come from memory, so those of a trial must be more than a processor's cache holds.
constexpr int64_t kPoolBytes = int64_t{192} << 20;

// The matrices grow until a matmul keeps the device busy for so long. No width is a power of two, whose rows would
// compete for the same places in a cache.
constexpr double kLongMatmul = 0.004;
constexpr int64_t kLeastWidth = 576;
constexpr int64_t kMostWidth = 2304;
constexpr int64_t kMostWidthOnGpu = 4608;

constexpr int64_t kRank = 16;
constexpr int64_t kHeadDim = 64;

double count_of(const Matrix& matrix) { return static_cast<double>(matrix.size()); }

class KernelTrials {
 public:
  KernelTrials(ops::Kernels& kernels, const model::DecoderOptions& options, Stopwatch& stopwatch,
               std::vector<Reading>& readings)
      : kernels_(kernels), options_(options), stopwatch_(stopwatch), readings_(readings), arena_(kernels) {
    for (size_t i = 0; i < values_.size(); ++i) values_[i] = 0.1F * RandomStream(0).normal(i);
  }

  double run() {
    grow_until_busy();
    const double share_of_cores = time_matmuls();
    for (const auto trial : {&KernelTrials::time_decoding, &KernelTrials::time_attention, &KernelTrials::time_rows,
                             &KernelTrials::time_codes, &KernelTrials::time_updates}) {
      arena_ = ops::Arena(kernels_);
      (this->*trial)();
    }
    return share_of_cores;
  }

 private:
  int64_t rows() const { return width_ * 8 / 9; }

  // Copies that double what is filled, so that little comes from the host.
  Matrix random(int64_t rows, int64_t cols, DType type, Place place = Place::kDevice) {
    const Matrix matrix = arena_.matrix(rows, cols, type, place);
    const Matrix all = matrix.flat();
    int64_t filled = std::min(std::ssize(values_), all.cols);
    kernels_.copy(ops::host_matrix(std::span(values_).first(filled)), all.col_range(0, filled));
    for (; filled < all.cols; filled *= 2) {
      const int64_t count = std::min(filled, all.cols - filled);
      kernels_.copy(all.col_range(0, count), all.col_range(filled, count));
    }
    return matrix;
  }
  Matrix activations(int64_t cols) { return random(rows(), cols, options_.compute); }

  // Returns a function that gives one matrix of a pool after the other.
  auto in_turn(const Matrix& pool, int64_t rows) {
    return
        [pool, rows, next = int64_t{0}]() mutable { return pool.row_range(next++ % (pool.rows / rows) * rows, rows); };
  }
  int64_t matrices_in_pool(int64_t bytes) const { return std::max<int64_t>(pool_bytes_ / bytes, 1); }
  auto weights_in_turn() {
    return in_turn(random(matrices_in_pool(2 * width_ * width_) * width_, width_, DType::kBF16), width_);
  }

  void add(Kind kind, const Work& work, const std::function<void()>& call) {
    readings_.push_back({kind, work, stopwatch_.time(call, kernels_)});
  }

  void grow_until_busy() {
    for (; width_ < (kernels_.is_on_host() ? kMostWidth : kMostWidthOnGpu); width_ *= 2) {
      const ops::WeightMatmul call{activations(width_), transposed(random(width_, width_, DType::kBF16)),
                                   activations(width_), Write::kOverwrite, options_.int8};
      if (stopwatch_.time([&] { kernels_.multiply_by_weight(call); }, kernels_, /*budget=*/0) >= kLongMatmul) break;
    }
  }

  double time_matmuls() {
    const Matrix in = activations(width_);
    const Matrix out = activations(width_);
    const auto weights = static_cast<double>(width_ * width_);
    const auto all_rows = static_cast<double>(rows());
    auto next_weight = weights_in_turn();
    const auto forward_and_back = [&](int64_t count) {
      for (const bool is_forward : {true, false})
        kernels_.multiply_by_weight(
            {in.top(count), {next_weight(), is_forward}, out.top(count), Write::kOverwrite, options_.int8});
    };
    // Most of a run's time follows from this one.
    constexpr double kLongBudget = 0.5;
    readings_.push_back({kMatmul, 2 * weights * Work{{kMatmul, all_rows}, {kPackedWeight, 1}},
                         stopwatch_.time([&] { forward_and_back(rows()); }, kernels_, kLongBudget)});
    const double share_of_cores = stopwatch_.share_of_cores();
    constexpr int64_t kFewestPacked = 144;  // Up to 128 rows, a matmul reads its weight in place.
    add(kPackedWeight, 2 * weights * Work{{kMatmul, kFewestPacked}, {kPackedWeight, 1}},
        [&] { forward_and_back(kFewestPacked); });

    const Matrix grad = arena_.matrix(width_, width_, DType::kF32);
    const Matrix other = activations(width_);
    add(kPlainMatmul, weights * Work{{kPlainMatmul, all_rows}, {kPackedWeight, 1}},
        [&] { kernels_.matmul(transposed(other), in, grad, Write::kOverwrite); });
    if (kernels_.is_on_host()) {
      const Matrix wide = random(rows(), width_, DType::kF32);
      add(kFp32Matmul, weights * Work{{kFp32Matmul, all_rows}, {kPackedWeight, 1}},
          [&] { kernels_.multiply_by_weight({wide, transposed(next_weight()), grad.top(rows())}); });
    }

    const Matrix factor = random(kRank, width_, options_.compute);
    const Matrix low_rank = activations(kRank);
    add(kThinMatmul, {{kThinMatmul, 3 * count_of(in) * kRank}}, [&] {
      kernels_.matmul(in, transposed(factor), low_rank);
      kernels_.matmul(transposed(low_rank), other, grad.top(kRank));
      kernels_.matmul(low_rank, factor, out);
    });
    add(kCall, {{kCall, 1}}, [&] { kernels_.matmul(low_rank.top(kRank), factor, out.top(kRank)); });
    return share_of_cores;
  }

  void time_decoding() {
    const Matrix in = activations(width_);
    const Matrix out = activations(width_);
    const auto weights = static_cast<double>(width_ * width_);
    std::function<Matrix()> next_weight = options_.int8 ? rounded_weights_in_turn() : weights_in_turn();
    const Matrix room = options_.int8 ? arena_.matrix(width_, width_, DType::kBF16) : Matrix();
    for (const auto& [kind, texts] : {std::pair{kDecodingRead, 1}, {kDecodingMatmul, 16}}) {
      ops::WeightMatmul call{in.top(texts),       transposed(room), out.top(texts),
                             Write::kOverwrite,   options_.int8,    {},
                             /*is_decoding=*/true};
      add(kind, weights * Work{{kDecodingMatmul, texts}, {kDecodingRead, options_.int8 ? 1 : 2}}, [&] {
        if (options_.int8) return kernels_.multiply_by_int8(call, next_weight());
        call.weight = transposed(next_weight());
        kernels_.multiply_by_weight(call);
      });
    }
  }

  std::function<Matrix()> rounded_weights_in_turn() {
    const Matrix weight = random(width_, width_, DType::kBF16);
    const int64_t height = ops::int8::kept_rows(width_);
    const int64_t count = matrices_in_pool(width_ * width_);
    auto next = in_turn(arena_.matrix(count * height, ops::int8::kept_words(width_), DType::kI32), height);
    for (int64_t i = 0; i < count; ++i) kernels_.round_to_int8(transposed(weight), next());
    return next;
  }

  // Short texts tell what a row costs, and long ones what a key does.
  void time_attention() {
    const auto heads = [&] { return activations(width_); };
    ops::Attention call{.query = heads(),
                        .key = heads(),
                        .value = heads(),
                        .out = heads(),
                        .log_sum_exp = arena_.matrix(rows(), width_ / kHeadDim, DType::kF32),
                        .head_dim = kHeadDim,
                        .scale = 1};
    const ops::AttentionGradients grads{heads(), heads(), heads(), heads()};
    for (const auto& [kind, length] : {std::pair{kAttention, rows() / 2}, {kAttentionRow, int64_t{32}}}) {
      std::vector<ops::Segment> segments;
      for (int64_t first = 0; first < rows(); first += length) segments.push_back({first, length, first, length});
      call.segments = segments;
      add(kind, (1 + kAttentionBackward) * count_of(call.query) * Work{{kAttention, length + 1}, {kAttentionRow, 1}},
          [&] {
            kernels_.attention(call);
            kernels_.attention_backward(call, grads);
          });
    }
  }

  void time_rows() {
    const Matrix stream = random(rows(), width_, DType::kF32);
    const Matrix gains = random(1, width_, DType::kF32);
    const Matrix out = activations(width_);
    const Matrix halves = activations(2 * width_);
    const Matrix grads = activations(2 * width_);
    const ops::Gating gating = ops::Gating::of_halves(halves, width_);
    // As pass_work counts an MLP's buffers: the norm's output, the halves and their product twice, and their gradients.
    add(kElementwise, {{kElementwise, (2 * 4 + 3) * count_of(out)}}, [&] {
      for (int sweep = 0; sweep < 2; ++sweep) {
        kernels_.rms_norm(stream, gains, /*eps=*/1, out);
        kernels_.gate(gating, out, ops::Gate::kSilu);
      }
      kernels_.gate_backward(gating, out, ops::Gating::of_halves(grads, width_), ops::Gate::kSilu);
    });
    const Matrix targets = arena_.matrix(rows(), 1, DType::kI32);
    const Matrix state = arena_.matrix(rows(), ops::kSoftmaxStateSize, DType::kF32);
    add(kLogit, {{kLogit, count_of(stream)}}, [&] { kernels_.softmax_tile(stream, 0, targets, state, out, {}); });
  }

  void time_codes() {
    const Matrix blocks = random(width_ * width_ / ops::kBlockElements, ops::kBlockElements, DType::kF32);
    const Matrix decoded = arena_.matrix(blocks.rows, blocks.cols, options_.compute);
    const auto words = [&](ops::Code code) { return arena_.matrix(blocks.rows, block_words(code), DType::kI32); };
    const Matrix nf4 = words(ops::Code::kNf4);
    const Matrix bytes = words(ops::Code::kSigned8);
    add(kQuantisedWeight, {{kQuantisedWeight, count_of(blocks)}},
        [&] { kernels_.quantise(ops::Code::kNf4, blocks, nf4); });
    add(kDequantisedWeight, {{kDequantisedWeight, count_of(blocks)}},
        [&] { kernels_.dequantise(ops::Code::kNf4, nf4, decoded); });
    add(kCodedState, {{kCodedState, count_of(blocks)}}, [&] {
      kernels_.quantise(ops::Code::kSigned8, blocks, bytes);
      kernels_.dequantise(ops::Code::kSigned8, bytes, blocks);
    });
  }

  void time_updates() {
    const ops::AdamWTile on_device = time_update(kUpdate, Place::kDevice);
    if (kernels_.is_on_host()) return;
    const ops::AdamWTile on_host = time_update(kHostUpdate, Place::kHost);
    add(kHostLink, {{kHostLink, 4 * count_of(on_host.weight)}},
        [&] { kernels_.start_copy(on_host.weight, on_device.weight); });
  }

  ops::AdamWTile time_update(Kind kind, Place place) {
    const int64_t count = pool_bytes_ / 16 / ops::kBlockElements * ops::kBlockElements;
    const auto zeros = [&] { return arena_.matrix(1, count, DType::kF32, place); };
    const ops::AdamWTile tile{zeros(), random(1, count, DType::kF32, place), zeros(), zeros()};
    ops::ExactSum sum;
    // Both read the gradient, and the second reads and writes the three others.
    add(kind, {{kind, 4 * (2 + 2 * 3) * count_of(tile.grad)}}, [&] {
      kernels_.sum_squares(tile.grad, sum);
      kernels_.adamw(
          tile,
          {.one_minus_beta1 = 0.1F, .beta2 = 0.999F, .one_minus_beta2 = 0.001F, .step_size = 1e-5F, .eps = 1e-8F});
    });
    return tile;
  }

  ops::Kernels& kernels_;
  const model::DecoderOptions& options_;
  Stopwatch& stopwatch_;
  std::vector<Reading>& readings_;
  ops::Arena arena_;
  std::vector<float> values_ = std::vector<float>(10'007);
  int64_t pool_bytes_ = std::clamp(launch::free_memory() / 4, kPoolBytes / 16, kPoolBytes);
  int64_t width_ = kLeastWidth;
};

}  // namespace

double time_kernels(ops::Kernels& kernels, const model::DecoderOptions& options, Stopwatch& stopwatch,
                    std::vector<Reading>& readings) {
  return KernelTrials(kernels, options, stopwatch, readings).run();
}

}  // namespace shardtune::timing
