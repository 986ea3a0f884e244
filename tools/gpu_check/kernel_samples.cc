// usage: kernel_samples cpu|cuda FOLDER
// Runs the kernels on random operands, and writes operands and results as FOLDER/CASE.NAME.ROWSxCOLUMNS in fp32, for
// kernels.py to compare with PyTorch.
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/random.h"
#include "ops/gpu.h"

namespace shardtune::ops {
namespace {

constexpr int64_t kTokens = 300;
constexpr int64_t kWidth = 256;
constexpr int64_t kHeadDim = 64;
constexpr std::array kSegments = {Segment{0, 1, 0, 1}, Segment{1, 170, 1, 170}, Segment{171, 129, 171, 129}};

class Case {
 public:
  Case(Kernels& under_test, fs::path prefix, DType activations)
      : kernels(under_test), type(activations), prefix_(std::move(prefix)), arena_(under_test) {}

  // Part of a wider matrix, as the model's operands are.
  Matrix input(const std::string& name, int64_t rows, int64_t cols, DType as) {
    const RandomStream random = RandomStream(0).at(name);
    std::vector<float> values(rows * cols);
    for (size_t i = 0; i < values.size(); ++i) values[i] = random.normal(i);
    return given(name, host_matrix(std::span(values), rows),
                 arena_.matrix(rows, rows == 1 ? cols : cols + 8, as).col_range(0, cols));
  }

  Matrix ids(const std::string& name, int64_t limit) {
    std::vector<int32_t> values(kTokens);
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<int32_t>(RandomStream(1).bits(i) % limit);
    const std::vector<float> as_floats(values.begin(), values.end());
    write(name, kTokens, as_floats);
    const Matrix matrix = room(kTokens, 1, DType::kI32);
    kernels.copy(host_matrix(std::span(values), kTokens), matrix);
    return matrix;
  }

  Matrix room(int64_t rows, int64_t cols, DType as = DType::kF32) { return arena_.matrix(rows, cols, as); }

  void save(const std::string& name, const Matrix& matrix) {
    std::vector<float> values(matrix.size());
    kernels.copy(matrix, host_matrix(std::span(values), matrix.rows));
    write(name, matrix.rows, values);
  }

  Kernels& kernels;
  DType type;

 private:
  Matrix given(const std::string& name, const Matrix& values, const Matrix& matrix) {
    kernels.copy(values, matrix);
    save(name, matrix);
    return matrix;
  }

  void write(const std::string& name, int64_t rows, std::span<const float> values) const {
    File(fmt::format("{}.{}.{}x{}", prefix_.string(), name, rows, std::ssize(values) / rows), File::Mode::kCreate)
        .write_at(0, std::as_bytes(values));
  }

  fs::path prefix_;
  Arena arena_;
};

void matmuls(Case& c) {
  const Matrix in = c.input("in", kTokens, kWidth, c.type);
  const Matrix weight = c.input("weight", 2 * kWidth, kWidth, c.type);
  const Matrix out = c.room(kTokens, 2 * kWidth, c.type);
  c.kernels.multiply_by_weight({in, transposed(weight), out});
  c.save("out", out);
  const Matrix grad_out = c.input("grad_out", kTokens, 2 * kWidth, c.type);
  const Matrix grad = c.room(2 * kWidth, kWidth);
  c.kernels.matmul(transposed(grad_out), in, grad);
  c.kernels.matmul(transposed(grad_out), in, grad, Write::kAdd, 0.5F);
  c.save("grad_weight", grad);
}

void norm(Case& c) {
  const Matrix in = c.input("in", kTokens, kWidth, DType::kF32);
  const Matrix weight = c.input("weight", 1, kWidth, c.type);
  const std::array results = {c.room(kTokens, kWidth, c.type), c.room(kTokens, kWidth), c.room(1, kWidth)};
  c.kernels.rms_norm(in, weight, 1e-2F, results[0]);
  c.kernels.rms_norm_backward(in, weight, 1e-2F, c.input("grad_out", kTokens, kWidth, DType::kF32), results[1],
                              results[2]);
  c.save("out", results[0]);
  c.save("grad_in", results[1]);
  c.save("grad_weight", results[2]);
}

void rope(Case& c) {
  const Matrix heads = c.input("in", kTokens, kWidth, c.type);
  c.kernels.rope(heads, c.input("angles", kTokens, kHeadDim, DType::kF32), /*inverse=*/false);
  c.save("out", heads);
}

void gate(Case& c, Gate kind) {
  const Matrix in = c.input("in", kTokens, 2 * kWidth, c.type);
  const std::array results = {c.room(kTokens, kWidth, c.type), c.room(kTokens, 2 * kWidth, c.type)};
  c.kernels.gate(ops::Gating::of_halves(in, kWidth), results[0], kind);
  c.kernels.gate_backward(ops::Gating::of_halves(in, kWidth), c.input("grad_out", kTokens, kWidth, c.type),
                          ops::Gating::of_halves(results[1], kWidth), kind);
  c.save("out", results[0]);
  c.save("grad_in", results[1]);
}

void attention(Case& c, int64_t window, float cap) {
  const auto heads = [](const Matrix& all) {
    return std::array{all.col_range(0, kWidth), all.col_range(kWidth, kWidth / 2),
                      all.col_range(3 * kWidth / 2, kWidth / 2)};
  };
  const auto [query, key, value] = heads(c.input("in", kTokens, 2 * kWidth, c.type));
  const Attention call{
      query, key,    value, c.room(kTokens, kWidth, c.type), c.room(kTokens, kWidth / kHeadDim), kSegments, kHeadDim,
      0.2F,  window, cap};
  const Matrix grad = c.room(kTokens, 2 * kWidth, c.type);
  c.kernels.attention(call);
  c.kernels.attention_backward(
      call, {c.input("grad_out", kTokens, kWidth, c.type), heads(grad)[0], heads(grad)[1], heads(grad)[2]});
  c.save("out", call.out);
  c.save("grad_in", grad);
}

void embedding(Case& c) {
  const Matrix ids = c.ids("ids", 100);
  const std::array results = {c.room(kTokens, kWidth), c.room(60, kWidth)};
  c.kernels.gather_rows(c.input("weight", 60, kWidth, c.type), 20, ids, results[0]);
  c.kernels.scatter_add_rows(c.input("grad_out", kTokens, kWidth, DType::kF32), ids, 20, results[1]);
  c.save("out", results[0]);
  c.save("grad_weight", results[1]);
}

void softmax(Case& c) {
  const Matrix logits = c.input("in", kTokens, kWidth, DType::kF32);
  const Matrix targets = c.ids("ids", kWidth);
  const Matrix state = c.room(kTokens, kSoftmaxStateSize);
  for (int64_t first = 0; first < kWidth; first += kHeadDim)
    c.kernels.softmax_tile(logits.col_range(first, kHeadDim), first, targets, state, {}, {});
  const Matrix out = c.room(kTokens, 1);
  c.kernels.softmax_log_probs(state, out);
  c.save("out", out);
}

void adamw(Case& c) {
  constexpr int64_t kSize = 100 * kBlockElements;
  const AdamWTile tile{c.input("weight", 1, kSize, DType::kF32), c.input("grad", 1, kSize, DType::kF32),
                       c.room(1, kSize), c.room(1, kSize)};
  ExactSum squares;
  c.kernels.sum_squares(tile.grad, squares);
  c.kernels.finish();
  auto sum = static_cast<float>(squares.value());
  c.save("squares", host_matrix(std::span(&sum, 1)));
  c.kernels.adamw(tile, {0.5F, 0.98F, 0.1F, 0.99F, 0.01F, 1, 10, 0.1F, 0, {1, 0.1, 0.9, 0.99, 0.2}});
  c.save("out", tile.weight);
}

void write_samples(const std::string& device, const fs::path& folder) {
  const std::unique_ptr<Kernels> kernels = device == "cuda" ? make_gpu_kernels() : make_portable_kernels();
  const std::map<std::string, void (*)(Case&)> cases = {
      {"matmuls", matmuls},
      {"norm", norm},
      {"rope", rope},
      {"embedding", embedding},
      {"softmax", softmax},
      {"adamw", adamw},
      {"silu", [](Case& c) { gate(c, Gate::kSilu); }},
      {"gelu", [](Case& c) { gate(c, Gate::kTanhGelu); }},
      {"attention", [](Case& c) { attention(c, 0, 0); }},
      {"window", [](Case& c) { attention(c, 50, 0); }},
      {"cap", [](Case& c) { attention(c, 50, 2); }},
  };
  for (const DType type : {DType::kF32, DType::kBF16}) {
    for (const auto& [name, run] : cases) {
      Case one(*kernels, folder / fmt::format("{}-{}", name, name_of(type)), type);
      run(one);
    }
  }
}

}  // namespace
}  // namespace shardtune::ops

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw shardtune::InputError("usage: kernel_samples cpu|cuda FOLDER");
    shardtune::ops::write_samples(argv[1], argv[2]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kernel_samples: %s\n", error.what());
    return 1;
  }
}
