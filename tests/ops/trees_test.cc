// Each kernel that mixes tokens gives a tree what it gives the separate samples that the tree stands for.
#include "ops/trees.h"

#include "ops/kernel_comparison.h"

namespace shardtune::ops {
namespace {

struct Growth {
  int64_t parent;
  int64_t parent_rows;
  int64_t rows;
};

// Each segment of the trees stands for one sample.
struct Forest {
  explicit Forest(const std::vector<Growth>& growths) {
    for (const auto [parent, parent_rows, count] : growths) {
      const int64_t before = parent < 0 ? 0 : trees[parent].first_position() + parent_rows;
      const int64_t first = std::ssize(sources);
      for (int64_t i = 0; i < before; ++i) sources.push_back(int64_t{sources[samples[parent].first_query + i]});
      for (int64_t i = 0; i < count; ++i) sources.push_back(rows + i);
      trees.push_back({rows, count, rows, before + count, 0, 0, 0, parent, parent_rows});
      samples.push_back({first, before + count, first, before + count});
      rows += count;
    }
  }

  // From a row for each of the trees' to one for each of the samples', and back.
  std::vector<float> copied(const std::vector<float>& values) const {
    const int64_t width = std::ssize(values) / rows;
    std::vector<float> copies;
    for (const int64_t row : sources) std::copy_n(&values[row * width], width, std::back_inserter(copies));
    return copies;
  }
  std::vector<float> summed(const std::vector<float>& copies) const {
    const size_t width = copies.size() / sources.size();
    std::vector<float> sums(rows * width);
    for (size_t i = 0; i < copies.size(); ++i) sums[sources[i / width] * width + i % width] += copies[i];
    return sums;
  }

  std::vector<Segment> trees;
  std::vector<Segment> samples;
  std::vector<int64_t> sources;
  int64_t rows = 0;
};

// Forks on and beside the edges of blocks and chunks, at a segment's first and last row, in rising and falling order,
// twice at one row, and along a chain of lone rows that is longer than a convolution's reach.
Forest awkward_forest() {
  return Forest({{-1, 0, 3},
                 {-1, 0, 133},
                 {1, 133, 70},
                 {2, 65, 5},
                 {2, 1, 1},
                 {4, 1, 1},
                 {5, 1, 1},
                 {6, 1, 18},
                 {1, 31, 2},
                 {1, 64, 64},
                 {1, 64, 33},
                 {1, 1, 9},
                 {-1, 0, 1},
                 {12, 1, 1},
                 {12, 1, 7},
                 {-1, 0, 20}});
}

// The operands that have a row for each token lie side by side in `in`.
struct Mixing {
  std::span<const Segment> segments;
  Matrix in;
  Matrix out;
  Matrix grad_out;
  Matrix grad_in;
  Matrix parameters;  // One row.
  Matrix grad_parameters;
};

struct MixingKernel {
  int64_t in_width;
  int64_t out_width;
  int64_t parameters;
  std::function<void(Bench&, const Mixing&)> run;  // Forward and backward.
  float fp32_tolerance = tolerance_of(DType::kF32);
};

struct MixingResults {
  bool operator==(const MixingResults&) const = default;

  std::vector<float> out;
  std::vector<float> grad_in;
  std::vector<float> grad_parameters;
};

// Either way the output has the samples' rows, and the input's gradient the trees'.
MixingResults run_mixing(Kernels& kernels, const MixingKernel& kernel, DType type, bool as_trees) {
  const Forest forest = awkward_forest();
  Bench b(kernels);
  const std::vector<float> in = b.read(b.random(forest.rows, kernel.in_width));
  const std::vector<float> grad_out = b.read(b.random(std::ssize(forest.sources), kernel.out_width));
  const int64_t rows = as_trees ? forest.rows : std::ssize(forest.sources);
  const Mixing mixing{.segments = as_trees ? forest.trees : forest.samples,
                      .in = b.from(as_trees ? in : forest.copied(in), rows, type),
                      .out = b.random(rows, kernel.out_width, type),
                      .grad_out = b.from(as_trees ? forest.summed(grad_out) : grad_out, rows, type),
                      .grad_in = b.random(rows, kernel.in_width, type),
                      .parameters = b.random(1, kernel.parameters),
                      .grad_parameters = b.random(1, kernel.parameters)};
  kernel.run(b, mixing);
  return {as_trees ? forest.copied(b.read(mixing.out)) : b.read(mixing.out),
          as_trees ? b.read(mixing.grad_in) : forest.summed(b.read(mixing.grad_in)), b.read(mixing.grad_parameters)};
}

void expect_trees_as_samples(const MixingKernel& kernel) {
  for (const DType type : kActivationTypes) {
    SCOPED_TRACE(name_of(type));
    const float tolerance = std::max(tolerance_of(type), kernel.fp32_tolerance);
    const MixingResults want = run_mixing(*make_portable_kernels(), kernel, type, /*as_trees=*/false);
    for_each_form([&](Kernels& kernels) {
      const MixingResults got = run_mixing(kernels, kernel, type, /*as_trees=*/true);
      EXPECT_TRUE(is_near(got.out, want.out, tolerance));
      EXPECT_TRUE(is_near(got.grad_in, want.grad_in, tolerance));
      EXPECT_TRUE(is_near(got.grad_parameters, want.grad_parameters, tolerance));
    });
  }
}

// Four query heads on two key heads.
MixingKernel attention_kernel(int64_t head_dim, int64_t window = 0, float cap = 0, bool has_sinks = false) {
  const auto run = [=](Bench& b, const Mixing& m) {
    const auto heads = [&](const Matrix& all, int64_t first, int64_t count) {
      return all.col_range(first * head_dim, count * head_dim);
    };
    const Attention call{.query = heads(m.in, 0, 4),
                         .key = heads(m.in, 4, 2),
                         .value = heads(m.in, 6, 2),
                         .out = m.out,
                         .log_sum_exp = b.random(m.in.rows, 4),
                         .segments = m.segments,
                         .head_dim = head_dim,
                         .scale = 1 / std::sqrt(static_cast<float>(head_dim)),
                         .window = window,
                         .score_cap = cap};
    b.kernels.attention(call);
    if (has_sinks) {
      b.kernels.attention_sinks(call, m.parameters);
      b.kernels.attention_sinks_backward(call, m.parameters, m.grad_out, m.grad_parameters);
    }
    b.kernels.attention_backward(call,
                                 {m.grad_out, heads(m.grad_in, 0, 4), heads(m.grad_in, 4, 2), heads(m.grad_in, 6, 2)});
  };
  return {8 * head_dim, 4 * head_dim, 4, run};
}

MixingKernel convolution_kernel(int64_t channels, int64_t taps, bool silu) {
  const auto run = [=](Bench& b, const Mixing& m) {
    const auto weight = [&](const Matrix& all) { return all.shaped(channels, taps); };
    const auto bias = [&](const Matrix& all) { return all.col_range(channels * taps, channels); };
    const Convolution call{m.in, weight(m.parameters), bias(m.parameters), m.out, silu, m.segments};
    b.kernels.convolution(call);
    b.kernels.convolution_backward(call, {m.grad_out, m.grad_in, weight(m.grad_parameters), bias(m.grad_parameters)});
  };
  return {channels, channels, channels * (taps + 1), run};
}

// Four value heads of 5 on two key heads of 6, with a memory that outlasts a chunk.
MixingKernel recurrence_kernel(bool is_delta_rule) {
  const auto run = [=](Bench& b, const Mixing& m) {
    const auto operands = [&]<typename Call>(Call call, const Matrix& rows, const Matrix& parameters) {
      call.query = rows.col_range(0, 12);
      call.key = rows.col_range(12, 12);
      call.value = rows.col_range(24, 20);
      call.rate = rows.col_range(44, 4);
      call.log_decay = parameters.col_range(0, 4);
      call.rate_bias = parameters.col_range(4, 4);
      (is_delta_rule ? call.strength : call.skip) = is_delta_rule ? rows.col_range(48, 4) : parameters.col_range(8, 4);
      return call;
    };
    for (int64_t head = 0; head < 4; ++head) b.set(m.parameters, 0, head, -2 - static_cast<float>(head));
    const Recurrence call =
        operands(Recurrence{.out = m.out, .key_dim = 6, .segments = m.segments}, m.in, m.parameters);
    b.kernels.recurrence(call);
    b.kernels.recurrence_backward(call, operands(RecurrenceGradients{m.grad_out}, m.grad_in, m.grad_parameters));
  };
  // As for the other scans, whose decays are exponentials of running sums.
  return {is_delta_rule ? 52 : 48, 20, 12, run, 0x1p-18F};
}

TEST(Trees, AttentionEqualsThatOfTheSamples) {
  for (const int64_t head_dim : {6, 32}) expect_trees_as_samples(attention_kernel(head_dim));
}

TEST(Trees, AttentionWithAWindowACapOrSinksEqualsThatOfTheSamples) {
  expect_trees_as_samples(attention_kernel(16, /*window=*/2));
  expect_trees_as_samples(attention_kernel(16, /*window=*/77, /*cap=*/1.5F));
  expect_trees_as_samples(attention_kernel(16, /*window=*/64, /*cap=*/0, /*has_sinks=*/true));
}

TEST(Trees, AConvolutionEqualsThatOfTheSamples) {
  expect_trees_as_samples(convolution_kernel(37, /*taps=*/4, /*silu=*/true));
  expect_trees_as_samples(convolution_kernel(520, /*taps=*/3, /*silu=*/false));
  expect_trees_as_samples(convolution_kernel(7, /*taps=*/1, /*silu=*/true));
}

TEST(Trees, ARecurrenceEqualsThatOfTheSamples) {
  for (const bool is_delta_rule : {true, false}) expect_trees_as_samples(recurrence_kernel(is_delta_rule));
}

TEST(Trees, GiveTheSameBitsOnAnyNumberOfThreads) {
  for (const MixingKernel& kernel : {attention_kernel(16), convolution_kernel(520, 4, true), recurrence_kernel(true)}) {
    const auto on = [&](int threads) {
      set_threads(threads);
      return run_mixing(*make_tuned_kernels(), kernel, DType::kF32, /*as_trees=*/true);
    };
    const MixingResults several = on(3);
    EXPECT_TRUE(on(1) == several);
  }
  set_threads(2);
}

TEST(Trees, RefuseABranchThatDoesNotGoOnFromItsParent) {
  std::vector<Segment> segments = awkward_forest().trees;
  EXPECT_EQ(trees_of(segments).size(), 4);
  ++segments[3].keys;
  EXPECT_ANY_THROW(trees_of(segments));
}

}  // namespace
}  // namespace shardtune::ops
