#include "ops/gpu/stream_kernels.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <c10/core/Event.h>

#include <cmath>
#include <exception>
#include <mutex>

#include "base/log.h"
#include "base/quantity.h"
#include "ops/gpu.h"
#include "ops/gpu/driver.h"
#include "ops/gpu/progress.h"
#include "ops/gpu/settled_values.h"

namespace shardtune::ops::gpu {
namespace {

constexpr int64_t kExponents = 256;
constexpr int kMantissaBits = 23;
// Most blocks' squares share a few exponents, and additions to one address queue up.
constexpr int64_t kBinsPerExponent = 32;

// Bounds the temporaries of the kernels that take a whole layer's weights.
constexpr int64_t kBlocksAtOnce = 1 << 15;

// Far slower than any sound host, even if all its ranks pin at once.
constexpr int64_t kFewestBytesPinnedInAMillisecond = 50'000;

// Any of them may allocate, load a module or launch, and so hang in the driver while every stream is idle.
void watch_aten_operators() {
  struct Operator final : at::ObserverContext {
    BlockingCall call;
  };
  const auto begin = [](const at::RecordFunction& /*called*/) -> std::unique_ptr<at::ObserverContext> {
    return std::make_unique<Operator>();
  };
  at::addGlobalCallback(at::RecordFunctionCallback(begin).scopes({at::RecordScope::FUNCTION}));
}

void check_results() {
  if (!SettledValues::are_being_read()) throw_if_discarded();
}

bool on_host(const Matrix& matrix) { return matrix.place == Place::kHost; }

at::Tensor pinned_like(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), at::TensorOptions(tensor.scalar_type()).pinned_memory(true));
}

void add_bins(const at::Tensor& bins, ExactSum& sum) {
  for (int exponent = 1; exponent < kExponents; ++exponent) {
    const int64_t mantissas = bins.const_data_ptr<int64_t>()[exponent];
    if (mantissas == 0) continue;
    if (exponent == kExponents - 1) return sum.add(INFINITY);
    // In halves, each of which a double holds exactly.
    const int power = exponent - 127 - kMantissaBits;
    sum.add(std::ldexp(static_cast<double>(mantissas & 0xffffffff), power));
    sum.add(std::ldexp(static_cast<double>(mantissas >> 32), power + 32));
  }
}

}  // namespace

StreamKernels::StreamKernels(at::Device device, bool high_priority)
    : PortableKernels({device}),
      stream_(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, high_priority)),
      host_(make_tuned_kernels()) {
  view_.stream = stream_;
  view_.make_current();
  watch_current_stream();
  static std::once_flag once;
  std::call_once(once, watch_aten_operators);
}

// The memory that the stream works on is about to be freed.
StreamKernels::~StreamKernels() {
  try {
    const BlockingCall waiting;
    stream_.synchronize();
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    if (std::uncaught_exceptions() == 0) log::warn("the GPU failed: {}", text.substr(0, text.find('\n')));
  }
}

Allocation StreamKernels::allocate(int64_t bytes) {
  const BlockingCall allocating;
  view_.make_current();
  try {
    const auto owner = std::make_shared<at::Tensor>(at::zeros({bytes}, on_gpu(at::kByte)));
    // Any stream may be the first to use it.
    stream_.synchronize();
    return {owner, static_cast<std::byte*>(owner->data_ptr())};
  } catch (const c10::OutOfMemoryError&) {
    throw GpuOutOfMemory("GPU {} ran out of memory for {} more", view_.device.index(), format_bytes(bytes));
  }
}

Allocation StreamKernels::allocate_pinned(int64_t bytes) {
  view_.make_current();
  const Allocation memory = allocate_host(bytes);
  const std::chrono::milliseconds allowance(bytes / kFewestBytesPinnedInAMillisecond);
  const LongCall pinning(allowance);
  driver::pin({memory.get(), static_cast<size_t>(std::max<int64_t>(bytes, 1))});
  return {memory.get(), [memory, allowance](std::byte* start) {
            const LongCall unpinning(allowance);
            driver::unpin(start);
          }};
}

Mark StreamKernels::mark() {
  const BlockingCall recording;
  view_.make_current();
  const auto event = std::make_shared<c10::Event>(view_.device.type());
  event->record(stream_);
  return event;
}

void StreamKernels::follow(const Mark& mark) {
  const BlockingCall following;
  view_.make_current();
  if (mark) static_cast<const c10::Event*>(mark.get())->block(stream_);
}

void StreamKernels::finish() {
  const BlockingCall waiting;
  view_.make_current();
  std::map<ExactSum*, at::Tensor> sums = std::exchange(sums_, {});
  for (auto& [sum, bins] : sums) {
    const at::Tensor by_exponent = bins.sum(1);
    bins = pinned_like(by_exponent).copy_(by_exponent, /*non_blocking=*/true);
  }
  stream_.synchronize();
  check_results();
  for (const auto& [sum, bins] : sums) add_bins(bins, *sum);
}

void StreamKernels::enqueue(const std::function<void()>& work) {
  view_.make_current();
  work();
}

void StreamKernels::start_copy(Matrix in, Matrix out) {
  expect(in.type == out.type && in.contiguous() && out.contiguous(), "a plain copy");
  if (out.size() > 0) view_(out).copy_(view_(in), /*non_blocking=*/true);
}

// ATen's pinned memory is not used again until the copies from it are over.
at::Tensor StreamKernels::upload(const Matrix& values) const {
  const at::Tensor source = view_(values);
  return pinned_like(source).copy_(source).to(view_.device, source.scalar_type(), /*non_blocking=*/true);
}

void StreamKernels::zero(Matrix out) { on_host(out) ? host_->zero(out) : PortableKernels::zero(out); }

void StreamKernels::copy(Matrix in, Matrix out, Write write) {
  if (out.size() == 0) return;
  if (on_host(in) && on_host(out)) return host_->copy(in, out, write);
  if (on_host(in)) return store(upload(in), out, write);
  store(on_host(out) && write == Write::kAdd ? view_(in).cpu() : view_(in), out, write);
  if (on_host(out)) check_results();
}

void StreamKernels::quantise(Code code, Matrix blocks, Matrix packed) {
  if (on_host(blocks)) return host_->quantise(code, blocks, packed);
  for (int64_t first = 0; first < blocks.rows; first += kBlocksAtOnce) {
    const int64_t count = std::min(kBlocksAtOnce, blocks.rows - first);
    PortableKernels::quantise(code, blocks.row_range(first, count), packed.row_range(first, count));
  }
}

void StreamKernels::dequantise(Code code, Matrix packed, Matrix blocks) {
  if (on_host(blocks)) return host_->dequantise(code, packed, blocks);
  for (int64_t first = 0; first < blocks.rows; first += kBlocksAtOnce) {
    const int64_t count = std::min(kBlocksAtOnce, blocks.rows - first);
    PortableKernels::dequantise(code, packed.row_range(first, count), blocks.row_range(first, count));
  }
}

// Each block's sum is rounded to fp32. Those are then added as integers, so that their order cannot matter.
void StreamKernels::sum_squares(Matrix values, ExactSum& sum) {
  if (on_host(values)) return host_->sum_squares(values, sum);
  const at::Tensor blocks = view_(values.shaped(values.size() / kBlockElements, kBlockElements));
  const at::Tensor bits = blocks.norm(2, {1}).square_().view(at::kInt);
  const at::Tensor exponents = bits.bitwise_right_shift(kMantissaBits).bitwise_and_(kExponents - 1);
  const at::Tensor mantissas = bits.bitwise_and((1 << kMantissaBits) - 1).add_(1 << kMantissaBits).to(at::kLong);
  const at::Tensor places =
      at::arange(blocks.size(0), on_gpu(at::kInt)).remainder_(kBinsPerExponent).add_(exponents, kBinsPerExponent);
  bins_of(sum).flatten().index_add_(0, places, mantissas);
}

at::Tensor StreamKernels::bins_of(ExactSum& sum) {
  view_.make_current();
  at::Tensor& bins = sums_[&sum];
  if (!bins.defined()) bins = at::zeros({kExponents, kBinsPerExponent}, on_gpu(at::kLong));
  return bins;
}

void StreamKernels::adamw(const AdamWTile& tile, const AdamWStep& step) {
  on_host(tile.weight) ? host_->adamw(tile, step) : PortableKernels::adamw(tile, step);
}

void StreamKernels::sgd(const SgdTile& tile, const SgdStep& step) {
  on_host(tile.weight) ? host_->sgd(tile, step) : PortableKernels::sgd(tile, step);
}

}  // namespace shardtune::ops::gpu
