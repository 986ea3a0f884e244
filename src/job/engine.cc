#include "job/engine.h"

#include <cmath>
#include <numeric>

#include "base/progress.h"
#include "ops/cpu.h"
#include "step/adamw.h"

namespace shardtune::job {
namespace {

using recipe::KernelChoice;
using recipe::Precision;

// Products reach full speed at about this height, and more only costs memory.
constexpr int64_t kMicroBatchTokens = 1024;
// With recomputation a layer's input is all that a token keeps, so one gather can serve this many micro-batches.
constexpr int64_t kRecomputedMicroBatches = 8;

#ifdef SHARDTUNE_TUNED_KERNELS
constexpr bool kHasTunedKernels = true;
#else
constexpr bool kHasTunedKernels = false;
#endif

}  // namespace

EngineOptions EngineOptions::resolve(recipe::TrainOptions& train, int ranks, int64_t longest_sample, bool training) {
  const KernelChoice kernels =
      train.kernels.value_or(kHasTunedKernels ? KernelChoice::kTuned : KernelChoice::kPortable);
  if (kernels == KernelChoice::kTuned && !kHasTunedKernels) {
    throw InputError("train.kernels is tuned, but this build has no tuned kernels; use train.kernels=portable");
  }
  // Scores and generated text are exact unless asked otherwise.
  const bool bf16_pays = training && kernels == KernelChoice::kTuned && ops::has_bf16_instructions();
  const Precision precision = train.precision.value_or(bf16_pays ? Precision::kBf16 : Precision::kFp32);
  // Sharded ranks exchange the whole model for each micro-batch.
  const int64_t tokens = train.micro_batch_tokens.value_or(kMicroBatchTokens * (ranks > 1 ? 2 : 1));
  const bool recompute = train.recompute.value_or(false);
  train.kernels = kernels;
  train.precision = precision;
  train.micro_batch_tokens = tokens;
  train.recompute = recompute;

  const int64_t most_useful = training ? train.batch * longest_sample : kMicroBatchTokens * 64;
  return {.kernels = kernels,
          .micro_batch_tokens = std::min(tokens, std::max(most_useful, longest_sample)),
          .decoder = {.compute = precision == Precision::kBf16 ? ops::DType::kBF16 : ops::DType::kF32,
                      .micro_batch_tokens = std::max(std::min(tokens, most_useful), longest_sample),
                      .micro_batches = training && recompute && ranks > 1 ? kRecomputedMicroBatches : 1,
                      .training = training,
                      .recompute = recompute}};
}

Engine::Engine(const ModelFiles& files, const EngineOptions& options, comm::Group& group)
    : kernels(options.kernels == KernelChoice::kTuned ? ops::make_tuned_kernels() : ops::make_portable_kernels()),
      store(files.architecture.units, {options.decoder.compute, step::kAdamWVectors}, *kernels, group),
      decoder(files.architecture, options.decoder, *kernels, store),
      stepper(decoder, store, objective, *kernels, group, options.micro_batch_tokens) {
  store.load([&](const unit::Parameter& parameter, int64_t first, const ops::Matrix& values) {
    files.weights.read(parameter, first, values);
  });
}

step::Totals Engine::evaluate(const data::Dataset& samples) {
  std::vector<int64_t> all(samples.size());
  std::iota(all.begin(), all.end(), 0);
  std::optional<Progress> progress;
  const step::Totals totals = stepper.evaluate(samples_at(samples, all), [&](int64_t done, int64_t passes) {
    if (done == passes) return;
    if (!progress) progress.emplace("validate", passes, done);
    progress->update(done, fmt::format("{}%", 100 * done / passes));
  });
  if (!std::isfinite(totals.loss)) {
    throw RunError("the validation loss is not finite; check the weights for NaN or infinity, or lower optimizer.lr");
  }
  return totals;
}

std::vector<unit::Sample> samples_at(const data::Dataset& samples, std::span<const int64_t> indices) {
  std::vector<unit::Sample> chosen;
  chosen.reserve(indices.size());
  for (const int64_t index : indices) chosen.push_back({{samples[index].input_ids, samples[index].labels}});
  return chosen;
}

}  // namespace shardtune::job
