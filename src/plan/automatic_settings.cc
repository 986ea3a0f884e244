#include "plan/automatic_settings.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/quantity.h"
#include "data/store/sample_order.h"
#include "launch/device.h"
#include "ops/cpu.h"
#include "ops/gpu.h"

namespace shardtune::planning {
namespace {

constexpr int64_t kEnoughSteps = 50;
constexpr int64_t kSmallestBatch = 4;
constexpr int64_t kMostEpochs = 5;

// A head has no bias, so it must also learn the labels' mean. It reaches about this many units in a short run,
constexpr double kLargestMean = 16;
// and so, where that mean is this many standard deviations from 0, its error is as large as the labels' spread.
constexpr double kLargestOffset = 100;

constexpr double kWidestScales = 16;  // Among the targets of one head.

// Rounded up, as by transformers' Trainer.
int64_t steps_of(double epochs, int64_t per_epoch) {
  return static_cast<int64_t>(std::ceil(epochs * static_cast<double>(per_epoch)));
}

// A power of two, so that scaling is exact.
double scale_of(const data::Dataset& samples, size_t target) {
  const auto count = static_cast<double>(samples.size());
  double mean = 0;
  for (int64_t i = 0; i < samples.size(); ++i) mean += samples.targets(i)[target] / count;
  double variance = 0;
  for (int64_t i = 0; i < samples.size(); ++i) variance += std::pow(samples.targets(i)[target] - mean, 2) / count;
  const double deviation = std::sqrt(variance);
  const double size = std::max(deviation, std::abs(mean) / kLargestMean);
  if (deviation > 1e-6 * std::abs(mean) && std::abs(mean) > kLargestOffset * deviation) {
    throw InputError(
        "data.label: the labels lie close to {:.6g}, with a standard deviation of {:.3g}, and a head as transformers "
        "loads it has no bias to hold such an offset; subtract it from them, or to train on them as they are set "
        "objective.label_scale={:.3g}",
        mean, deviation, size);
  }
  return size == 0 ? 1 : std::exp2(std::round(std::log2(size)));
}

}  // namespace

Arithmetic resolve_arithmetic(const recipe::Recipe& request, bool training) {
  using recipe::KernelChoice;
  using recipe::Precision;
  const recipe::Device device = launch::resolve_device(request.device);
  const bool on_gpu = device == recipe::Device::kCuda;
  const KernelChoice kernels = request.train.kernels.value_or(KernelChoice::kTuned);
  if (request.train.precision == Precision::kInt8 && on_gpu) {
    throw InputError(
        "train.precision is int8, which only CPUs have kernels for; use train.precision=bf16, or device=cpu");
  }
  // A plan may be for GPUs that are elsewhere.
  const bool bf16_pays = on_gpu ? ops::find_gpus().count == 0 || ops::find_gpus().have_bf16
                                : kernels == KernelChoice::kTuned && ops::has_bf16_instructions();
  // On a CPU, scores and generated text are exact unless asked otherwise. A GPU's tensor cores do not multiply fp32.
  const Precision usual = (training || on_gpu) && bf16_pays ? Precision::kBf16 : Precision::kFp32;
  return {device, kernels, request.train.precision.value_or(usual), training && request.train.exact};
}

Length resolve_length(const recipe::Recipe& request, std::span<const int64_t> part_sizes) {
  const int64_t samples = data::samples_in_epoch(part_sizes, request.data);
  const recipe::TrainOptions& train = request.train;
  const bool has_length = train.steps || request.data.epoch_steps;
  // Smaller batches come first, as they give more steps without showing any sample again.
  const bool may_shrink = !train.batch && !has_length;
  int64_t batch = train.batch.value_or(kUsualBatch);
  const auto is_short = [&] { return steps_of(train.epochs.value_or(1), ceil_div(samples, batch)) < kEnoughSteps; };
  while (may_shrink && batch > kSmallestBatch && is_short()) batch /= 2;

  const int64_t per_epoch = data::SampleOrder(part_sizes, batch, request.seed, request.data).steps_per_epoch();
  const int64_t enough_epochs = std::clamp<int64_t>((kEnoughSteps + per_epoch / 2) / per_epoch, 1, kMostEpochs);
  const double epochs = train.epochs.value_or(has_length ? 1 : enough_epochs);
  return {.batch = batch,
          .epochs = epochs,
          .steps = train.steps.value_or(steps_of(epochs, per_epoch) * request.objective.steps_per_round()),
          .is_given_in_steps = train.steps.has_value(),
          .eval_epochs = train.eval_epochs};
}

double automatic_rate(const recipe::Recipe& request, const objective::ObjectiveOptions& objective) {
  const optim::OptimizerOptions& optimizer = request.optimizer;
  if (optimizer.name == optim::Optimizer::kMuon && optimizer.adjust_lr != optim::RateAdjustment::kMatchRmsAdamW) {
    throw InputError(
        "optimizer.lr=auto is AdamW's rate, which suits Muon only with optimizer.adjust_lr=match_rms_adamw; choose "
        "that, or give optimizer.lr");
  }
  const double adam = request.trains_adapter() ? 2e-4 : objective.has_head() ? 1e-4 : 2e-5;
  const double rate = request.optimizer.name == optim::Optimizer::kSgd ? 3e-2 : adam;
  const bool compares =
      objective.is_preference() || objective.name == objective::Loss::kKto || objective.name == objective::Loss::kGrpo;
  return compares ? rate / 4 : rate;
}

double automatic_label_scale(const data::Dataset& samples) {
  std::vector<double> scales(samples.targets_per_sample());
  for (size_t target = 0; target < scales.size(); ++target) scales[target] = scale_of(samples, target);
  const auto [least, most] = std::ranges::minmax_element(scales);
  if (*most <= kWidestScales * *least) return *most;
  throw InputError(
      "data.label: {} varies about {:.0f} times as much as {}, which would be lost beside it; bring them to like "
      "sizes, or "
      "to train on them as they are set objective.label_scale={}",
      samples.classes()[most - scales.begin()], *most / *least, samples.classes()[least - scales.begin()], *most);
}

}  // namespace shardtune::planning
