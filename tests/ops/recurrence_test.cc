// The kernels that carry a state along a sequence: the causal convolution, Gated DeltaNet and Mamba2.
#include <numeric>

#include "ops/kernel_comparison.h"

namespace shardtune::ops {
namespace {

std::vector<Segment> texts_of(std::initializer_list<int64_t> lengths) {
  std::vector<Segment> segments;
  int64_t first = 0;
  for (const int64_t length : lengths) {
    segments.push_back({first, length, first, length});
    first += length;
  }
  return segments;
}

// Around the tuned kernels' chunk of 32 tokens, and the portable ones' of 64.
std::vector<Segment> awkward_texts() { return texts_of({1, 2, 17, 31, 32, 33, 64, 65, 101}); }

int64_t tokens_in(std::span<const Segment> segments) { return segments.back().first_query + segments.back().queries; }

// Runs `kernel` on two texts in pieces of unequal length, as when generating. The states start as rubbish.
template <typename Call>
void run_in_pieces(Bench& b, Call call, int64_t state_size, void (Kernels::*kernel)(const Call&)) {
  const std::span<const Segment> texts = call.segments;
  call.states = b.random(3, state_size);
  std::array<int64_t, 2> done{};
  for (const auto counts : {std::array<int64_t, 2>{1, 37}, {1, 1}, {2, 1}, {1000, 1000}}) {
    std::array<Segment, 2> pieces;
    for (int64_t i = 0; i < 2; ++i) {
      const int64_t count = std::min(counts[i], texts[i].queries - done[i]);
      pieces[i] = {texts[i].first_query + done[i], count, 0, done[i] + count, /*text=*/2 - 2 * i};
      done[i] += count;
    }
    call.segments = pieces;
    (b.kernels.*kernel)(call);
  }
}

Convolution random_convolution(Bench& b, std::span<const Segment> segments, int64_t channels, int64_t taps,
                               DType type = DType::kF32) {
  return {.in = b.random(tokens_in(segments), channels, type),
          .weight = b.random(channels, taps),
          .bias = b.random(1, channels),
          .out = b.random(tokens_in(segments), channels, type),
          .silu = true,
          .segments = segments};
}

TEST(Convolution, ForwardAndBackward) {
  const std::vector<Segment> segments = texts_of({1, 2, 3, 4, 23});
  for (const DType type : kActivationTypes) {
    for (const bool is_plain : {false, true}) {
      expect_same(type, [&](Bench& b) {
        for (const auto [channels, taps] : {std::array<int64_t, 2>{7, 4}, {64, 3}, {37, 1}, {1101, 2}}) {
          Convolution call = random_convolution(b, segments, channels, taps, type);
          const auto rows = [&] { return b.random(call.in.rows, call.in.cols, type); };
          ConvolutionGradients grads{rows(), rows(), b.random(channels, taps), b.random(1, channels)};
          if (is_plain) call.bias = grads.weight = grads.bias = {};
          call.silu = !is_plain;
          b.kernels.convolution(call);
          b.kernels.convolution_backward(call, grads);
          b.kernels.zero(grads.out);
        }
      });
    }
  }
}

TEST(Convolution, SeesOnlyTheEarlierTokensOfItsOwnText) {
  const std::vector<Segment> segments = texts_of({4, 2});
  for_each_form([&](Kernels& kernels) {
    Bench b(kernels);
    const Convolution call{.in = b.from<float>({1, 2, 3, 4, 5, 6}, 6, DType::kF32),
                           .weight = b.from<float>({100, 10, 1}, 1, DType::kF32),
                           .out = b.random(6, 1),
                           .segments = segments};
    kernels.convolution(call);
    EXPECT_EQ(b.read(call.out), (std::vector<float>{1, 12, 123, 234, 5, 56}));
    kernels.convolution_backward(call, {call.in, call.out});
    EXPECT_EQ(b.read(call.out), (std::vector<float>{321, 432, 43, 4, 65, 6}));
  });
}

TEST(Convolution, ContinuingFromAStateEqualsTheWholeText) {
  const std::vector<Segment> segments = texts_of({9, 45});
  for_each_form([&](Kernels& kernels) {
    Bench b(kernels);
    for (const int64_t taps : {2, 4}) {
      const Convolution call = random_convolution(b, segments, 37, taps);
      kernels.convolution(call);
      const std::vector<float> whole = b.read(call.out);
      kernels.zero(call.out);
      run_in_pieces(b, call, (taps - 1) * 37, &Kernels::convolution);
      EXPECT_TRUE(is_near(b.read(call.out), whole, tolerance_of(DType::kF32))) << taps << " taps";
    }
  });
}

struct ScanShape {
  const char* name;
  bool is_delta_rule;
  int64_t key_heads;
  int64_t key_dim;
  int64_t value_heads;
  int64_t value_dim;
  float log_decay;
};

constexpr std::array kScanShapes = {
    ScanShape{"DeltaNet with shared keys", true, 2, 6, 4, 21, -2},
    ScanShape{"DeltaNet with a long memory", true, 1, 48, 1, 32, -6},
    ScanShape{"DeltaNet that forgets at once", true, 2, 16, 2, 7, 3},
    ScanShape{"Mamba2 with shared keys", false, 1, 37, 3, 5, -2},
    ScanShape{"Mamba2 that forgets at once", false, 2, 8, 2, 16, 3},
};

// A decay is the exponential of a difference of two running sums, and is as far off as those are rounded. Where it
// is strong they reach a thousand.
float scan_tolerance(const ScanShape& shape, DType type = DType::kF32) {
  return std::max(tolerance_of(type), shape.log_decay > 0 ? 0x1p-14F : 0x1p-18F);
}

Recurrence random_recurrence(Bench& b, const ScanShape& shape, std::span<const Segment> segments,
                             DType type = DType::kF32) {
  const int64_t heads = shape.value_heads;
  const auto rows = [&](int64_t cols) { return b.random(tokens_in(segments), cols, type); };
  Recurrence call{.query = rows(shape.key_heads * shape.key_dim),
                  .key = rows(shape.key_heads * shape.key_dim),
                  .value = rows(heads * shape.value_dim),
                  .rate = rows(heads),
                  .strength = shape.is_delta_rule ? rows(heads) : Matrix(),
                  .log_decay = b.random(1, heads),
                  .rate_bias = b.random(1, heads, DType::kF32, 0.5F),
                  .skip = shape.is_delta_rule ? Matrix() : b.random(1, heads),
                  .out = rows(heads * shape.value_dim),
                  .key_dim = shape.key_dim,
                  .segments = segments};
  for (int64_t head = 0; head < heads; ++head)
    b.set(call.log_decay, 0, head, shape.log_decay - 0.3F * static_cast<float>(head));
  if (!shape.is_delta_rule) {
    call.lowest_rate = 0.2F;
    call.highest_rate = 1.5F;
  }
  return call;
}

// Runs the backward pass into new matrices.
RecurrenceGradients run_backward(Bench& b, const Recurrence& call, const Matrix& grad_out, bool of_parameters) {
  const auto like = [&](const Matrix& input) {
    return input ? b.random(input.rows, input.cols, input.type) : Matrix();
  };
  const auto if_wanted = [&](const Matrix& input) { return of_parameters ? like(input) : Matrix(); };
  const RecurrenceGradients grads{grad_out,
                                  like(call.query),
                                  like(call.key),
                                  like(call.value),
                                  like(call.rate),
                                  like(call.strength),
                                  if_wanted(call.log_decay),
                                  if_wanted(call.rate_bias),
                                  if_wanted(call.skip)};
  b.kernels.recurrence_backward(call, grads);
  return grads;
}

std::vector<double> head_in(const Matrix& all, int64_t token, int64_t head, int64_t width) {
  const float* const first = all.row<float>(token) + head * width;
  return {first, first + width};
}

double dot_of(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void set_length(std::vector<double>& values, double length) {
  const double factor = length / std::sqrt(dot_of(values, values) + Recurrence::kLengthEps);
  for (double& value : values) value *= factor;
}

// The definition in ops/recurrence.h, for one token of one head of an fp32 call. `state` is S^T.
void scan_token(const Recurrence& call, int64_t token, int64_t head, std::vector<std::vector<double>>& state,
                double* out) {
  const auto scalar = [&](const Matrix& all, int64_t row) -> double { return all ? all.row<float>(row)[head] : 0; };
  const int64_t key_head = head / (call.value_heads() / call.key_heads());
  std::vector<double> query = head_in(call.query, token, key_head, call.key_dim);
  std::vector<double> key = head_in(call.key, token, key_head, call.key_dim);
  const std::vector<double> value = head_in(call.value, token, head, call.value_dim());
  if (call.is_delta_rule()) {
    set_length(query, 1 / std::sqrt(call.key_dim));
    set_length(key, 1);
  }
  const double rate = std::clamp<double>(std::log1p(std::exp(scalar(call.rate, token) + scalar(call.rate_bias, 0))),
                                         call.lowest_rate, call.highest_rate);
  const double kept = std::exp(-std::exp(scalar(call.log_decay, 0)) * rate);
  const double strength = 1 / (1 + std::exp(-scalar(call.strength, token)));
  for (size_t j = 0; j < value.size(); ++j) {
    for (double& element : state[j]) element *= kept;
    const double update = call.is_delta_rule() ? strength * (value[j] - dot_of(state[j], key)) : rate * value[j];
    for (size_t i = 0; i < key.size(); ++i) state[j][i] += key[i] * update;
    out[j] = dot_of(state[j], query) + scalar(call.skip, 0) * value[j];
  }
}

std::vector<double> scan_in_double(const Recurrence& call) {
  std::vector<double> out(call.out.size());
  for (const Segment& segment : call.segments) {
    for (int64_t head = 0; head < call.value_heads(); ++head) {
      std::vector state(call.value_dim(), std::vector<double>(call.key_dim));
      for (int64_t token = segment.first_query; token < segment.first_query + segment.queries; ++token)
        scan_token(call, token, head, state, &out[token * call.out.cols + head * call.value_dim()]);
    }
  }
  return out;
}

std::vector<float> scan_token_by_token(const Recurrence& call) {
  const std::vector<double> exact = scan_in_double(call);
  return {exact.begin(), exact.end()};
}

// By central differences. No head reads another's parameter, so all move at once.
std::vector<float> slopes_of(const Recurrence& call, const Matrix& parameter, const std::vector<float>& grad_out) {
  constexpr float kStep = 0x1p-12F;
  const std::span values(parameter.row<float>(0), parameter.cols);
  const std::vector<float> given(values.begin(), values.end());
  std::vector<double> rises(values.size());
  std::vector<double> runs(values.size());
  for (const float sign : {1.0F, -1.0F}) {
    for (size_t head = 0; head < values.size(); ++head) {
      values[head] = given[head] + sign * kStep;
      runs[head] += sign * values[head];
    }
    for (size_t i = 0; const double out : scan_in_double(call)) {
      rises[i / call.value_dim() % values.size()] += sign * out * grad_out[i];
      ++i;
    }
  }
  std::ranges::copy(given, values.begin());
  std::ranges::transform(rises, runs, rises.begin(), std::divides());
  return {rises.begin(), rises.end()};
}

TEST(Recurrence, EqualsALoopOverTheTokensInDouble) {
  const std::vector<Segment> segments = awkward_texts();
  for (const ScanShape& shape : kScanShapes) {
    std::vector<float> want;
    for_each_form([&](Kernels& kernels) {
      Bench b(kernels);
      const Recurrence call = random_recurrence(b, shape, segments);
      if (want.empty()) want = scan_token_by_token(call);
      kernels.recurrence(call);
      EXPECT_TRUE(is_near(b.read(call.out), want, scan_tolerance(shape))) << shape.name;
    });
  }
}

TEST(Recurrence, ForwardAndBackwardEqualAutograds) {
  const std::vector<Segment> segments = awkward_texts();
  for (const DType type : kActivationTypes) {
    for (const ScanShape& shape : kScanShapes) {
      SCOPED_TRACE(shape.name);
      expect_same_within(scan_tolerance(shape, type), [&](Bench& b) {
        const Recurrence call = random_recurrence(b, shape, segments, type);
        b.kernels.recurrence(call);
        run_backward(b, call, b.random(call.out.rows, call.out.cols, type), /*of_parameters=*/shape.log_decay < 0);
      });
    }
  }
}

// A decay's gradient adds up terms that cancel, and their roundings count as many times as it is strong. So the loop
// is the judge here, and not another kernel in fp32.
TEST(Recurrence, TheDecaysGradientIsTheSlopeOfThatLoop) {
  const std::vector<Segment> segments = awkward_texts();
  for (const ScanShape& shape : kScanShapes) {
    std::vector<float> want;
    for_each_form([&](Kernels& kernels) {
      Bench b(kernels);
      const Recurrence call = random_recurrence(b, shape, segments);
      const Matrix grad_out = b.random(call.out.rows, call.out.cols);
      if (want.empty()) want = slopes_of(call, call.log_decay, b.read(grad_out));
      RecurrenceGradients grads = run_backward(b, call, grad_out, /*of_parameters=*/false);
      grads.log_decay = b.from(std::vector<float>(shape.value_heads), 1, DType::kF32);
      kernels.recurrence_backward(call, grads);
      const float tolerance = scan_tolerance(shape) * std::max(std::exp(shape.log_decay), 1.0F);
      EXPECT_TRUE(is_near(b.read(grads.log_decay), want, tolerance)) << shape.name;
    });
  }
}

TEST(Recurrence, ContinuingFromAStateEqualsTheWholeText) {
  const std::vector<Segment> segments = texts_of({9, 110});
  for_each_form([&](Kernels& kernels) {
    for (const ScanShape& shape : kScanShapes) {
      Bench b(kernels);
      const Recurrence call = random_recurrence(b, shape, segments);
      run_in_pieces(b, call, call.value.cols * call.key_dim, &Kernels::recurrence);
      EXPECT_TRUE(is_near(b.read(call.out), scan_token_by_token(call), scan_tolerance(shape))) << shape.name;
    }
  });
}

TEST(Recurrence, NotEvenNanCrossesFromOneTextToAnother) {
  const std::vector<Segment> segments = texts_of({45, 35, 70});
  for_each_form([&](Kernels& kernels) {
    for (const ScanShape& shape : kScanShapes) {
      Bench b(kernels);
      const Recurrence call = random_recurrence(b, shape, segments);
      const Matrix grad_out = b.random(call.out.rows, call.out.cols);
      const auto results_of_middle_text = [&] {
        kernels.recurrence(call);
        const RecurrenceGradients grads = run_backward(b, call, grad_out, /*of_parameters=*/false);
        std::vector<float> results;
        for (const Matrix& all : {call.out, grads.query, grads.key, grads.value, grads.rate})
          std::ranges::copy(b.read(all.row_range(45, 35)), std::back_inserter(results));
        return results;
      };
      const std::vector<float> before = results_of_middle_text();
      for (const Matrix& all : {call.query, call.key, call.value, call.rate, grad_out}) {
        for (const int64_t token : {0, 44, 80}) std::fill_n(all.row<float>(token), all.cols, std::nanf(""));
      }
      EXPECT_TRUE(is_near(results_of_middle_text(), before, 0)) << shape.name;
    }
  });
}

}  // namespace
}  // namespace shardtune::ops
