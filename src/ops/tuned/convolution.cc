#include <map>
#include <vector>

#include "ops/trees.h"
#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/convolution.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

// Some of the channels, with their weights turned so that a vector holds several channels of one tap.
struct Strip {
  Strip(const Convolution& of, int64_t first_channel, int64_t channels)
      : call(of), first(first_channel), width(channels), taps(of.weight.cols), weights(taps * width) {
    for (int64_t channel = 0; channel < width; ++channel) {
      for (int64_t lag = 0; lag < taps; ++lag)
        weights[lag * width + channel] = call.weight.row<float>(first + channel)[taps - 1 - lag];
    }
  }

  template <typename T>
  T* row(const Matrix& all, const Segment& segment, int64_t token) const {
    return all.row<T>(segment.first_query + token) + first;
  }

  // The input that came `age` tokens before a segment that continues a text.
  float* earlier(const Segment& segment, int64_t age) const {
    return call.states.row<float>(segment.text) + (taps - 1 - age) * call.in.cols + first;
  }

  template <typename T, typename At>
  HWY_INLINE Vec input(const At& at, const Segment& segment, int64_t token) const {
    if (token >= 0) return at.load(row<T>(call.in, segment, token));
    if (segment.is_branch()) {
      const int64_t inherited = row_before(call.segments, segment, -token);
      return inherited < 0 ? splat(0) : at.load(call.in.row<T>(inherited) + first);
    }
    return segment.begins_text() ? splat(0) : at.load(earlier(segment, -token));
  }

  template <typename T, typename At>
  HWY_INLINE Vec convolve(const At& at, const Segment& segment, int64_t token) const {
    Vec sum = call.bias ? at.load(call.bias.row<float>(0) + first) : splat(0);
    for (int64_t lag = 0; lag < taps; ++lag)
      sum = hn::MulAdd(at.load(&weights[lag * width]), input<T>(at, segment, token - lag), sum);
    return sum;
  }

  const Convolution& call;
  int64_t first;
  int64_t width;
  int64_t taps;
  std::vector<float> weights;  // [lag, width]
};

void convolve_channels(const Convolution& call, int64_t first, int64_t width) {
  const Strip strip(call, first, width);
  with_activation_type(call.in.type, [&]<typename T>(T) HWY_ATTR {
    for (const Segment& segment : call.segments) {
      for (int64_t token = 0; token < segment.queries; ++token) {
        each_vector(width, [&](auto at) HWY_ATTR {
          const Vec sum = strip.convolve<T>(at, segment, token);
          at.store(call.silu ? hn::Mul(sum, sigmoid(sum)) : sum, strip.row<T>(call.out, segment, token));
        });
      }
      // The oldest first, so that none is replaced before it is read.
      for (int64_t age = call.states ? strip.taps - 1 : 0; age > 0; --age) {
        each_vector(width, [&](auto at) HWY_ATTR {
          at.store(strip.input<T>(at, segment, segment.queries - age), strip.earlier(segment, age));
        });
      }
    }
  });
}

// Adds what the first tokens of branches give to the gradients of their ancestors' inputs. It is summed in fp32 first,
// since a row may have many branches.
template <typename T>
void add_across_forks(const Strip& strip, const ConvolutionGradients& grads) {
  std::map<int64_t, std::vector<float>> by_row;
  for (const Segment& segment : strip.call.segments) {
    for (int64_t age = 1; age < strip.taps; ++age) {
      const int64_t row = row_before(strip.call.segments, segment, age);
      if (row < 0) break;
      float* const sum = by_row.try_emplace(row, strip.width).first->second.data();
      for (int64_t lag = age; lag < std::min(strip.taps, age + segment.queries); ++lag) {
        each_vector(strip.width, [&](auto at) HWY_ATTR {
          const Vec grad = at.load(strip.row<T>(grads.out, segment, lag - age));
          put(at, hn::Mul(grad, at.load(&strip.weights[lag * strip.width])), sum, Write::kAdd);
        });
      }
    }
  }
  for (const auto& sum : by_row) {
    each_vector(strip.width, [&](auto at) HWY_ATTR {
      put(at, at.load(sum.second.data()), grads.in.row<T>(sum.first) + strip.first, Write::kAdd);
    });
  }
}

// From the last token back, so that the later tokens' gradients have been through SiLU's slope already.
void convolve_channels_backward(const Convolution& call, const ConvolutionGradients& grads, int64_t first,
                                int64_t width) {
  const Strip strip(call, first, width);
  std::vector<float> grad_weights(strip.weights.size());
  with_activation_type(call.in.type, [&]<typename T>(T) HWY_ATTR {
    for (const Segment& segment : call.segments) {
      for (int64_t token = segment.queries - 1; token >= 0; --token) {
        each_vector(width, [&](auto at) HWY_ATTR {
          Vec grad = at.load(strip.row<T>(grads.out, segment, token));
          if (call.silu) {
            const Vec sum = strip.convolve<T>(at, segment, token);
            const Vec s = sigmoid(sum);
            grad = hn::Mul(grad, hn::MulAdd(hn::Mul(sum, s), hn::Sub(splat(1), s), s));
            at.store(grad, strip.row<T>(grads.out, segment, token));
          }
          Vec grad_in = hn::Mul(grad, at.load(strip.weights.data()));
          for (int64_t lag = 1; lag < std::min(strip.taps, segment.queries - token); ++lag) {
            grad_in = hn::MulAdd(at.load(strip.row<T>(grads.out, segment, token + lag)),
                                 at.load(&strip.weights[lag * width]), grad_in);
          }
          at.store(grad_in, strip.row<T>(grads.in, segment, token));
          if (grads.bias) put(at, grad, grads.bias.row<float>(0) + first, Write::kAdd);
          for (int64_t lag = 0; grads.weight && lag < strip.taps; ++lag)
            put(at, hn::Mul(grad, strip.input<T>(at, segment, token - lag)), &grad_weights[lag * width], Write::kAdd);
        });
      }
    }
    add_across_forks<T>(strip, grads);
  });
  for (int64_t channel = 0; grads.weight && channel < width; ++channel) {
    for (int64_t lag = 0; lag < strip.taps; ++lag)
      grads.weight.row<float>(first + channel)[strip.taps - 1 - lag] += grad_weights[lag * width + channel];
  }
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(convolve_channels);
HWY_EXPORT(convolve_channels_backward);

// Threads share out the channels, so that each weight's gradient is summed in order.
constexpr int64_t kChannelsPerTask = 512;

void TunedKernels::convolution(const Convolution& call) {
  parallel_ranges(call.in.cols, kChannelsPerTask, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(convolve_channels)(call, begin, end - begin);
  });
}

void TunedKernels::convolution_backward(const Convolution& call, const ConvolutionGradients& grads) {
  parallel_ranges(call.in.cols, kChannelsPerTask, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(convolve_channels_backward)(call, grads, begin, end - begin);
  });
}

}  // namespace shardtune::ops::tuned
#endif
