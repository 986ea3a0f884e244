#include "job/engine_options.h"

#include "base/profile.h"
#include "ops/cpu.h"
#include "step/optimizer.h"

namespace shardtune::job {
namespace {

using recipe::KernelChoice;
using recipe::Precision;

#ifdef SHARDTUNE_TUNED_KERNELS
constexpr bool kHasTunedKernels = true;
#else
constexpr bool kHasTunedKernels = false;
#endif

ops::DType type_of(Precision precision) { return precision == Precision::kBf16 ? ops::DType::kBF16 : ops::DType::kF32; }

}  // namespace

void resolve_arithmetic(recipe::Recipe& recipe, bool training) {
  recipe::TrainOptions& train = recipe.train;
  recipe.device = recipe.device.value_or(recipe::Device::kCpu);
  train.kernels = train.kernels.value_or(kHasTunedKernels ? KernelChoice::kTuned : KernelChoice::kPortable);
  if (train.kernels == KernelChoice::kTuned && !kHasTunedKernels) {
    throw InputError("train.kernels is tuned, but this build has no tuned kernels; use train.kernels=portable");
  }
  const bool bf16_pays =
      recipe.device == recipe::Device::kCuda || (train.kernels == KernelChoice::kTuned && ops::has_bf16_instructions());
  // Scores and generated text are exact unless asked otherwise.
  train.precision = train.precision.value_or(training && bf16_pays ? Precision::kBf16 : Precision::kFp32);
  if (train.precision == Precision::kInt8 && training && recipe.lora.rank == 0 && recipe.lora.init.empty()) {
    throw InputError(
        "train.precision is int8, which is for frozen weights, but this run trains them all; add lora.rank=16, or use "
        "train.precision=auto");
  }
}

ops::DType save_type(const recipe::Recipe& recipe, const model::Architecture& model) {
  if (model.adapter || recipe.train.save_dtype == recipe::SaveType::kFp32) return ops::DType::kF32;
  if (recipe.train.save_dtype)
    return recipe.train.save_dtype == recipe::SaveType::kBf16 ? ops::DType::kBF16 : ops::DType::kF16;
  // Norms are often stored wider than the rest.
  const model::LayerPlan& layer = model.layers.front();
  return model.units[layer.unit].parameters[layer.linears[model::kGateUp].projections.front().weight].stored;
}

EngineOptions EngineOptions::from(const recipe::Recipe& recipe) {
  const recipe::TrainOptions& train = recipe.train;
  const recipe::ParallelOptions& parallel = recipe.parallel;
  const ops::DType compute = type_of(train.precision.value_or(Precision::kFp32));
  return {
      .kernels = train.kernels.value_or(KernelChoice::kPortable),
      .batching = {train.micro_batch_tokens.value_or(1024), train.micro_batches_per_pass.value_or(1)},
      .decoder = {.compute = compute,
                  .recompute = train.recompute.value_or(false),
                  .int8 = train.precision == Precision::kInt8},
      .store = {.compute = compute,
                .optimizer_state = step::optimizer_state(recipe.optimizer),
                .second_rate = recipe.optimizer.second_lr_for,
                .strategy = parallel.sharding.value_or(shard::Strategy::kNoShard),
                .replicas = static_cast<int>(parallel.replicas),
                .offload = parallel.offload.value_or(shard::Offload::kNone),
                .offload_dir = parallel.offload_dir.value_or(""),
                .keep_whole = parallel.keep_whole,
                .bucket_elements = parallel.bucket_size / bytes_of(ops::DType::kF32),
                .average_in_collective = parallel.average_in_collective,
                .reduce_type = type_of(parallel.reduce_dtype),
                .gather_type = parallel.gather_dtype,
                .reshard_after_forward = parallel.reshard_after_forward,
                .overlap = parallel.overlap,
                .fuse_grad_accumulation = parallel.fuse_grad_accumulation},
  };
}

std::unique_ptr<ops::Kernels> make_kernels(const EngineOptions& options, bool /*imaginary*/) {
  std::unique_ptr<ops::Kernels> kernels =
      options.kernels == KernelChoice::kTuned ? ops::make_tuned_kernels() : ops::make_portable_kernels();
  return profile::requested() ? ops::profiled(std::move(kernels)) : std::move(kernels);
}

}  // namespace shardtune::job
