#pragma once

#include <benchmark/benchmark.h>

#include <array>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "base/random.h"
#include "ops/cpu.h"
#include "ops/kernels.h"

// How a kernel's benchmark is set up, for its tuned and its portable form.
namespace shardtune::ops {

constexpr int64_t kTokens = 1024;
constexpr int64_t kHidden = 576;
constexpr int64_t kIntermediate = 1536;
constexpr int64_t kHeadDim = 64;
constexpr int64_t kKeyWidth = 3 * kHeadDim;
constexpr int64_t kRank = 16;
constexpr int64_t kLayerWeights = 3'540'992;
constexpr std::array kSegments = {Segment{0, 512, 0, 512}, Segment{512, 512, 512, 512}};

// Makes one benchmark's operands, and times its call.
class Trial {
 public:
  Trial(benchmark::State& state, Kernels& under_test, DType activations)
      : kernels(under_test), type(activations), state_(state), arena_(under_test) {}

  Matrix random(int64_t rows, int64_t cols, DType as) {
    const RandomStream stream = RandomStream(0).at(bytes_);
    std::vector<float> values(rows * cols);
    for (size_t i = 0; i < values.size(); ++i) values[i] = i < kPeriod ? stream.normal(i) : values[i - kPeriod];
    return filled(host_matrix(std::span(values), rows), as);
  }
  Matrix activations(int64_t rows, int64_t cols) { return random(rows, cols, type); }
  Matrix floats(int64_t rows, int64_t cols) { return random(rows, cols, DType::kF32); }

  Matrix words(int64_t rows, int64_t cols) {
    const std::vector<int32_t> zeros(rows * cols);
    return filled(host_matrix(std::span(zeros), rows), DType::kI32);
  }

  Matrix ids() {
    std::vector<int32_t> values(kTokens);
    std::iota(values.rbegin(), values.rend(), 0);
    return filled(host_matrix(std::span(values), kTokens), DType::kI32);
  }

  Matrix filled(const Matrix& values, DType as) {
    const Matrix matrix = arena_.matrix(values.rows, values.cols, as);
    kernels.copy(values, matrix);
    bytes_ += std::ssize(matrix.bytes());
    return matrix;
  }

  // Reports the rate of `operations` if there are any, and otherwise that at which the operands go by.
  void time(const std::function<void()>& call, int64_t operations = 0) {
    call();
    while (state_.KeepRunning()) call();
    if (operations == 0) return state_.SetBytesProcessed(state_.iterations() * bytes_);
    state_.counters["operations"] = {static_cast<double>(operations), benchmark::Counter::kIsIterationInvariantRate};
  }

  Kernels& kernels;
  DType type;

 private:
  static constexpr size_t kPeriod = 10'007;  // Drawing every value would take longer than the benchmark.

  benchmark::State& state_;
  Arena arena_;
  int64_t bytes_ = 0;
};

using Body = std::function<void(Trial&)>;

inline void add(const std::string& name, const Body& body, DType type = DType::kF32) {
  for (const auto& [kind, make] : {std::pair{"tuned", &make_tuned_kernels}, {"portable", &make_portable_kernels}}) {
    const auto run = [body, type, make](benchmark::State& state) {
      const std::unique_ptr<Kernels> kernels = make();
      Trial trial(state, *kernels, type);
      body(trial);
    };
    benchmark::RegisterBenchmark(kind + ("/" + name), run)->UseRealTime()->Unit(benchmark::kMicrosecond);
  }
}

inline void add_in_each_type(const std::string& name, const Body& body) {
  add(name + "/fp32", body);
  if (has_bf16_instructions()) add(name + "/bf16", body, DType::kBF16);
}

// Each registers the benchmarks in the file of its name.
void add_matmuls();
void add_token_mixers();
void add_mlps();
void add_elementwise();
void add_heads();

}  // namespace shardtune::ops
