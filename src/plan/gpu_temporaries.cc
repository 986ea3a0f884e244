#include "plan/gpu_temporaries.h"

#include <algorithm>

#include "ops/gpu.h"

namespace shardtune::planning {
namespace {

// The unused end of the arena's last slab, cuBLAS's workspace, and each stream's pools of small tensors.
constexpr int64_t kAllocatorsOwnBytes = int64_t{160} << 20;
// It rounds a large allocation up to a multiple of this.
constexpr int64_t kSegmentStepBytes = int64_t{2} << 20;

// Those of the arena that grow in number with the model.
int64_t matrix_count(const model::Architecture& model, const EngineOptions& options) {
  // The weights, the master weights and the gradients, beside the optimizer's.
  const int64_t trained_vectors = 3 + std::ssize(options.store.optimizer_state);
  int64_t count = 0;
  for (const unit::Unit& unit : model.units) {
    if (options.store.offload != shard::Offload::kNone) break;
    if (std::ranges::any_of(unit.parameters, &unit::Parameter::trained)) count += trained_vectors;
    if (!std::ranges::all_of(unit.parameters, &unit::Parameter::trained)) ++count;
  }
  if (options.decoder.input_offload.to == model::InputOffload::To::kNowhere) count += std::ssize(model.layers);
  const int64_t lowest_kept = options.decoder.recompute ? model::lowest_kept_layer(model, options.decoder) : 0;
  for (const model::LayerPlan& layer : std::span(model.layers).subspan(lowest_kept)) {
    for (const model::BlockPlan& plan : layer.blocks)
      count += std::ranges::count(plan.block->buffers(), model::Buffer::Use::kSaved, &model::Buffer::use);
  }
  return count;
}

// The portable forms are chains of ATen's operators in fp32, each of which makes a tensor as large as its operand.
int64_t portable_form_bytes(const model::Architecture& model, const model::DecoderOptions& decoder) {
  constexpr int64_t kFloat = bytes_of(ops::DType::kF32);
  constexpr int64_t kLiveTensors = 3;
  // Dropout hashes in five tensors of int64.
  constexpr int64_t kDropoutBytes = 40;
  const int64_t tokens = decoder.micro_batch_tokens;
  const int64_t head = std::min(decoder.pass_tokens, decoder.head_tile.tokens) *
                       std::min(model.config.vocabulary, decoder.head_tile.ids);
  int64_t most = kLiveTensors * kFloat * std::max(head, decoder.pass_tokens * model.config.hidden);
  for (const model::LinearPlan* linear : model.linears()) {
    const int64_t weight = linear->inputs * linear->outputs * std::max<int64_t>(linear->experts, 1);
    most = std::max(most, kFloat * (weight + kLiveTensors * tokens * std::max(linear->inputs, linear->outputs)));
    if (linear->dropout > 0) most = std::max(most, (kDropoutBytes + kFloat) * tokens * linear->inputs);
  }
  return most;
}

int64_t kernel_bytes(const model::Architecture& model, const EngineOptions& options) {
  const model::Cost blocks = model.cost(options.decoder.micro_batch_tokens, options.decoder.tile_tokens);
  const bool in_bf16 = options.decoder.compute == ops::DType::kBF16;
  // Before Ampere, bf16 factors are converted as a portable matmul's are.
  const bool converts = in_bf16 && ops::find_gpus().count > 0 && !ops::find_gpus().have_bf16;
  const int64_t unfolded = options.decoder.shares_prefixes ? blocks.gpu_scratch_for_branches : 0;
  if (options.kernels == recipe::KernelChoice::kTuned && !converts)
    return unfolded + (in_bf16 ? blocks.gpu_scratch : blocks.gpu_scratch_without_flash);
  return unfolded + portable_form_bytes(model, options.decoder) + blocks.gpu_scratch_without_flash +
         std::max(blocks.autograd, blocks.cpu_scratch_with_dropout);
}

// The divergence has only its portable form.
int64_t divergence_bytes(const model::Architecture& model, const model::DecoderOptions& decoder) {
  constexpr int64_t kLiveTensors = 4;
  const model::HeadTile tile = model::divergence_tile(decoder.head_tile);
  return kLiveTensors * bytes_of(ops::DType::kF32) * std::min(decoder.pass_tokens, tile.tokens) *
         std::max(std::min(model.config.vocabulary, tile.ids), model.config.hidden);
}

}  // namespace

int64_t gpu_temporary_bytes(const model::Architecture& model, const EngineOptions& options) {
  int64_t of_kernels = kernel_bytes(model, options);
  int64_t matrices = matrix_count(model, options);
  if (const SecondModel* second = options.second.get()) {
    of_kernels = std::max({of_kernels, kernel_bytes(second->architecture, options),
                           second->is_teacher() ? divergence_bytes(model, options.decoder) : 0});
    if (options.store.offload == shard::Offload::kNone) matrices += std::ssize(second->architecture.units);
  }
  return of_kernels + kAllocatorsOwnBytes + kSegmentStepBytes * matrices;
}

}  // namespace shardtune::planning
