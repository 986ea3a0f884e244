#include "plan/plan.h"

#include "base/local_path.h"
#include "data/sources/sources.h"
#include "optim/optimizer.h"

namespace shardtune::planning {
namespace {

// Large enough that a GPU spends its time in the kernels, and not in starting them.
constexpr model::HeadTile kGpuHeadTile{4096, 16384};
constexpr int64_t kGpuDoraTile = 1 << 25;

// Only a sample that is longer than a micro-batch should be is cut into tiles, and never into shorter ones than these,
// beside whose matmuls it costs little to read the weights once more, or to start the kernels.
constexpr int64_t kShortestTile = 2048;
constexpr int64_t kShortestGpuTile = 8192;

model::InputOffload input_offload(const Layout& layout) {
  using enum model::InputOffload::To;
  if (layout.offload_activations == shard::Offload::kNone) return {};
  return {layout.offload_activations == shard::Offload::kCpu ? kHost : kDisk, layout.offload_dir};
}

ops::DType type_of(recipe::Precision precision) {
  return precision == recipe::Precision::kBf16 ? ops::DType::kBF16 : ops::DType::kF32;
}

recipe::SaveType save_type_of(ops::DType type) {
  if (type == ops::DType::kBF16) return recipe::SaveType::kBf16;
  return type == ops::DType::kF16 ? recipe::SaveType::kFp16 : recipe::SaveType::kFp32;
}

}  // namespace

Training Training::of(const recipe::Recipe& request, const Task& task, const Arithmetic& arithmetic,
                      const Length& length) {
  Training training{task};
  training.model = request.model;
  training.revision = request.revision;
  training.from_scratch = request.train.from_scratch;
  training.seed = request.seed;
  training.lora = request.lora;
  training.optimizer = request.optimizer;
  training.eval = request.eval;
  training.report = request.report;
  training.arithmetic = arithmetic;
  training.length = length;
  training.output = output_folder(request);
  training.checkpoint = request.checkpoint;
  training.fault_tolerance = request.fault_tolerance;
  return training;
}

Layout Layout::of(const recipe::TrainOptions& train, const recipe::ParallelOptions& parallel) {
  return {.batching = {train.micro_batch_tokens.value_or(1024), train.micro_batches_per_pass.value_or(1)},
          .share_prefixes = train.share_prefixes.value_or(false),
          .recompute = train.recompute.value_or(false),
          .recomputed_layers = train.recomputed_layers,
          .sharding = parallel.sharding.value_or(shard::Strategy::kNoShard),
          .replicas = parallel.replicas.value_or(1),
          .offload = parallel.offload.value_or(shard::Offload::kNone),
          .offload_activations = parallel.offload_activations.value_or(shard::Offload::kNone),
          .offload_dir = parallel.offload_dir.value_or(""),
          .memory_limit = parallel.memory_limit.value_or(0),
          .bucket_size = parallel.bucket_size,
          .average_in_collective = parallel.average_in_collective,
          .reduce_dtype = parallel.reduce_dtype,
          .gather_dtype = parallel.gather_dtype,
          .reshard_after_forward = parallel.reshard_after_forward,
          .overlap = parallel.overlap,
          .fuse_grad_accumulation = parallel.fuse_grad_accumulation,
          .keep_whole = parallel.keep_whole,
          .hold_weights = parallel.hold_weights};
}

EngineOptions engine_options(const Arithmetic& arithmetic, const Layout& layout,
                             const optim::OptimizerOptions& optimizer) {
  const ops::DType compute = type_of(arithmetic.precision);
  EngineOptions options{
      .kernels = arithmetic.kernels,
      .batching = layout.batching,
      .decoder = {.compute = compute,
                  .recompute = layout.recompute,
                  .int8 = arithmetic.precision == recipe::Precision::kInt8,
                  .head_tile = arithmetic.on_gpu() ? kGpuHeadTile : model::HeadTile(),
                  .dora_tile = arithmetic.on_gpu() ? kGpuDoraTile : model::DecoderOptions().dora_tile},
      .store = {.compute = compute,
                .optimizer_state = optim::optimizer_state(optimizer),
                .whole_matrices = optimizer.name == optim::Optimizer::kMuon,
                .on_gpu = arithmetic.on_gpu(),
                .strategy = layout.sharding,
                .replicas = static_cast<int>(layout.replicas),
                .offload = layout.offload,
                .offload_dir = layout.offload_dir,
                .keep_whole = layout.keep_whole,
                .average_in_collective = layout.average_in_collective,
                .reduce_type = type_of(layout.reduce_dtype),
                .gather_type = layout.gather_dtype,
                .reshard_after_forward = layout.reshard_after_forward,
                .overlap = layout.overlap,
                .fuse_grad_accumulation = layout.fuse_grad_accumulation,
                .exact = arithmetic.exact},
  };
  options.batching.exact = arithmetic.exact;
  if (layout.recomputed_layers) options.decoder.recomputed_layers = *layout.recomputed_layers;
  options.decoder.tile_tokens =
      std::max(layout.batching.micro_batch_tokens, arithmetic.on_gpu() ? kShortestGpuTile : kShortestTile);
  options.decoder.input_offload = input_offload(layout);
  if (layout.bucket_size) options.store.bucket_elements = *layout.bucket_size / bytes_of(ops::DType::kF32);
  return options;
}

recipe::Recipe as_recipe(const Training& training) {
  const Length& length = training.length;
  return {.model = training.model,
          .revision = training.revision,
          .output = training.output.string(),
          .seed = training.seed,
          .device = training.arithmetic.device,
          .data = training.data,
          .train = {.epochs = length.epochs,
                    .steps = length.is_given_in_steps ? std::optional(length.steps) : std::nullopt,
                    .batch = length.batch,
                    .exact = training.arithmetic.exact,
                    .precision = training.arithmetic.precision,
                    .kernels = training.arithmetic.kernels,
                    .from_scratch = training.from_scratch,
                    .eval_every = length.eval_every,
                    .eval_epochs = length.eval_epochs,
                    .save_dtype = save_type_of(training.save_type)},
          .optimizer = training.optimizer,
          .lora = training.lora,
          .tuning = training.tuning,
          .objective = training.objective,
          .eval = training.eval,
          .report = training.report,
          .checkpoint = training.checkpoint,
          .fault_tolerance = training.fault_tolerance};
}

recipe::Recipe as_recipe(const Plan& plan) {
  const Training& training = plan;
  return with_layout(as_recipe(training), plan.layout);
}

recipe::Recipe with_task(recipe::Recipe request, const Task& task) {
  request.data = task.data;
  request.objective = task.objective;
  request.tuning = task.tuning;
  return request;
}

recipe::Recipe with_layout(recipe::Recipe request, const Layout& layout) {
  request.train.micro_batch_tokens = layout.batching.micro_batch_tokens;
  request.train.micro_batches_per_pass = layout.batching.micro_batches;
  request.train.share_prefixes = layout.share_prefixes;
  request.train.recompute = layout.recompute;
  request.train.recomputed_layers = layout.recomputed_layers;
  request.parallel = {.sharding = layout.sharding,
                      .replicas = layout.replicas,
                      .offload = layout.offload,
                      .offload_activations = layout.offload_activations,
                      .offload_dir = layout.offload_dir,
                      .memory_limit = layout.memory_limit,
                      .bucket_size = layout.bucket_size,
                      .average_in_collective = layout.average_in_collective,
                      .reduce_dtype = layout.reduce_dtype,
                      .gather_dtype = layout.gather_dtype,
                      .reshard_after_forward = layout.reshard_after_forward,
                      .overlap = layout.overlap,
                      .fuse_grad_accumulation = layout.fuse_grad_accumulation,
                      .keep_whole = layout.keep_whole,
                      .hold_weights = layout.hold_weights};
  return request;
}

std::string to_message(const Plan& plan) {
  recipe::Recipe message = as_recipe(plan);
  message.fault_tolerance.shadow = plan.shadow != Shadow::kNone;
  return recipe::to_yaml(message);
}

recipe::Recipe request_from(const std::string& message, const recipe::Recipe& own) {
  recipe::Recipe request = recipe::from_yaml(message, "the plan of rank 0");
  request.model = own.model;
  request.lora.init = own.lora.init;
  // As rank 0 asked for them, so that the ranks of a host share one entry of the token cache.
  request.data = own.data;
  const std::string teacher_revision = request.objective.teacher_revision;
  const std::optional<int64_t> sampling_batch = request.objective.sampling_batch;
  request.objective = own.objective;
  request.objective.sampling_batch = sampling_batch;
  request.objective.teacher_revision = teacher_revision;
  if (own.parallel.offload_dir) request.parallel.offload_dir = own.parallel.offload_dir;
  return request;
}

fs::path output_folder(const recipe::Recipe& request) {
  require_local_path(request.output.value_or(""), "output");
  if (request.output) return *request.output;
  const fs::path model = (fs::current_path() / request.model / "").lexically_normal().parent_path().filename();
  return fs::path("runs") / (model.string() + "-" + data::short_name(request.data));
}

}  // namespace shardtune::planning
