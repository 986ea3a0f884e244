#include <array>

#include "recipe/key_tables.h"

namespace shardtune::recipe {
namespace {

using optim::Optimizer;
using optim::OptimizerOptions;
using optim::RateAdjustment;
using optim::Schedule;
using optim::Sync;
using shard::GatherType;
using shard::Offload;
using shard::Strategy;

KeyBuilder betas_key(std::string name, std::string help) {
  const auto get = [](const Recipe& recipe) { return std::vector{recipe.optimizer.beta1, recipe.optimizer.beta2}; };
  const auto set = [](Recipe& recipe, const Setting& setting) {
    recipe.optimizer.beta1 = std::get<std::vector<double>>(setting)[0];
    recipe.optimizer.beta2 = std::get<std::vector<double>>(setting)[1];
  };
  return KeyBuilder(
      {.name = std::move(name), .type = Type::kNumberPair, .help = std::move(help), .get = get, .set = set});
}

std::vector<Key> run_keys() {
  return {
      key("model", in(&Recipe::model),
          "A Hub id or address, a model folder, or a run, checkpoint or adapter to train further."),
      key("revision", in(&Recipe::revision), "The branch, tag or commit of a model on the Hub."),
      key("output", in(&Recipe::output), "The run's folder. auto is runs/<model>-<data>.")
          .unset_by("auto")
          .may_change()
          .known_as({"output_dir"}),
      key("seed", in(&Recipe::seed), "Decides the order of samples, new weights, dropout and noise.").at_most(0x1p63),
      choice("device", in(&Recipe::device), {{"auto", std::nullopt}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}},
             "Where to compute. auto is cuda if this build has it and finds a GPU.")
          .may_change(),

      key("train.epochs", in(&TrainOptions::epochs),
          "Passes over the data, as in 3 or 0.5, rounded up to whole steps. auto is 1, or more for a small file, so "
          "that it gets enough steps.")
          .unset_by("auto")
          .above(0)
          .count_with_fractions()
          .may_change()
          .known_as({"num_train_epochs"}),
      key("train.steps", in(&TrainOptions::steps),
          "Optimizer steps. Wins over train.epochs, and repeats the data as needed.")
          .unset_by("none")
          .at_least(1)
          .may_change()
          .known_as({"max_steps"}),
      key("train.batch", in(&TrainOptions::batch),
          "The global batch size: samples in one optimizer step, over all ranks and replicas. auto is 16, or fewer for "
          "a small file.")
          .unset_by("auto")
          .at_least(1)
          .known_as({"batch_size"}),
      key("train.micro_batch_tokens", in(&TrainOptions::micro_batch_tokens),
          "The tokens in one micro-batch. Changes memory and speed, and the result only through rounding.")
          .may_change()
          .unset_by("auto")
          .at_least(1),
      key("train.micro_batches_per_pass", in(&TrainOptions::micro_batches_per_pass),
          "How many micro-batches share one all-gather or disk read of a layer. More need more memory, but little with "
          "train.recompute.")
          .unset_by("auto")
          .at_least(1)
          .may_change(),
      key("train.share_prefixes", in(&TrainOptions::share_prefixes),
          "Whether samples of a step that open alike have that prefix computed once. auto does so wherever it changes "
          "only the rounding. true is an error elsewhere, as with dropout.")
          .unset_by("auto")
          .may_change(),
      key("train.exact", in(&TrainOptions::exact),
          "Whether the weights come out the same, bit for bit, with any ranks, sharding, offload, recomputation, "
          "threads or failures, on one type of CPU. Gradients then take twice the memory.")
          .may_change(),
      choice(
          "train.precision", in(&TrainOptions::precision),
          {{"auto", std::nullopt}, {"fp32", Precision::kFp32}, {"bf16", Precision::kBf16}, {"int8", Precision::kInt8}},
          "The type of the matmuls. auto is bf16 on a GPU from Ampere on, and to train on a CPU that has instructions "
          "for it. Otherwise it is fp32. int8 is for a CPU: the matmuls with the model's weights run in 8 bits."),
      choice("train.kernels", in(&TrainOptions::kernels),
             {{"auto", std::nullopt}, {"tuned", KernelChoice::kTuned}, {"portable", KernelChoice::kPortable}},
             "The tuned kernels, or the portable ones that they are tested against.")
          .may_change(),
      key("train.recompute", in(&TrainOptions::recompute),
          "Activation checkpointing: whether to keep only each layer's input, and run the layer again in the backward "
          "pass. Saves memory and costs time. auto recomputes only as many layers as it must.")
          .unset_by("auto")
          .may_change()
          .known_as({"gradient_checkpointing"}),
      key("train.recomputed_layers", in(&TrainOptions::recomputed_layers),
          "How many layers are recomputed, from the lowest that is trained. With train.recompute=true, auto is all.")
          .unset_by("auto")
          .at_least(1)
          .may_change(),
      key("train.from_scratch", in(&TrainOptions::from_scratch),
          "Whether to start from random weights instead of the model's."),
      key("train.clip", in(&OptimizerOptions::clip), "Gradient clipping: the limit on the global norm. 0 is off.")
          .known_as({"max_grad_norm"}),
      key("train.eval_every", in(&TrainOptions::eval_every),
          "Steps between validations. Validation also runs before step 1 and at the end; with 0, only then.")
          .unset_by("auto"),
      key("train.eval_epochs", in(&TrainOptions::eval_epochs),
          "Epochs between validations, as in 0.25, but at least one step. train.eval_every wins if it is a number.")
          .unset_by("none")
          .at_most(1e6)
          .known_as({"evaluation_epochs"}),
      choice("train.save_dtype", in(&TrainOptions::save_dtype),
             {{"auto", std::nullopt}, {"fp32", SaveType::kFp32}, {"bf16", SaveType::kBf16}, {"fp16", SaveType::kFp16}},
             "The type of the saved model. auto is the base model's. Adapters are always fp32."),

      choice("optimizer.name", in(&OptimizerOptions::name),
             {{"adamw", Optimizer::kAdamW},
              {"adam", Optimizer::kAdam},
              {"adamw_8bit", Optimizer::kAdamW8Bit},
              {"sgd", Optimizer::kSgd},
              {"muon", Optimizer::kMuon}},
             "The optimizer. adamw_8bit keeps its two moments in a quarter of the memory. muon orthogonalises the "
             "updates of the layers' matrices, and is AdamW for the other tensors."),
      key("optimizer.lr", in(&OptimizerOptions::lr),
          "The peak learning rate. auto depends on the objective and the optimizer; for cross_entropy with AdamW it is "
          "2e-5, or 2e-4 with LoRA.")
          .unset_by("auto")
          .known_as({"learning_rate"}),
      key("optimizer.second_lr", in(&OptimizerOptions::second_lr),
          "The peak learning rate of the tensors in optimizer.second_lr_for.")
          .unset_by("none")
          .known_as({"differential_learning_rate"}),
      key("optimizer.second_lr_for", in(&OptimizerOptions::second_lr_for),
          "Parts of tensors' names, or patterns with *, as in [embed_tokens,lm_head] or [lora_B].")
          .unset_by("none")
          .known_as({"differential_learning_rate_layers"}),
      key("optimizer.momentum", in(&OptimizerOptions::momentum),
          "SGD's or Muon's momentum, of which none is kept with 0. auto is 0.9, or 0.95 for Muon.")
          .below(1)
          .unset_by("auto"),
      key("optimizer.nesterov", in(&OptimizerOptions::nesterov),
          "Whether the momentum is Nesterov's. auto is true only for Muon.")
          .unset_by("auto"),
      choice("optimizer.adjust_lr", in(&OptimizerOptions::adjust_lr),
             {{"match_rms_adamw", RateAdjustment::kMatchRmsAdamW},
              {"original", RateAdjustment::kOriginal},
              {"spectral_unclamped", RateAdjustment::kSpectralUnclamped}},
             "How Muon scales the learning rate for a matrix's shape. With match_rms_adamw, AdamW's rates suit it.")
          .known_as({"adjust_lr_fn"}),
      betas_key("optimizer.betas", "The decay rates of Adam's two moments.").below(1),
      key("optimizer.eps", in(&OptimizerOptions::eps), "Added to the root of Adam's second moment.").above(0),
      key("optimizer.weight_decay", in(&OptimizerOptions::weight_decay),
          "The weight decay of every trained tensor. adam and sgd add it to the gradient, and adamw and muon decouple "
          "it."),
      choice("optimizer.schedule", in(&OptimizerOptions::schedule),
             {{"constant", Schedule::kConstant}, {"linear", Schedule::kLinear}, {"cosine", Schedule::kCosine}},
             "How the learning rate falls after the warm-up."),
      key("optimizer.warmup_steps", in(&OptimizerOptions::warmup_steps),
          "Steps over which the learning rate rises from 0."),
      key("optimizer.warmup_epochs", in(&OptimizerOptions::warmup_epochs),
          "The warm-up in epochs, as in 0.1. optimizer.warmup_steps wins if it is above 0.")
          .at_most(1e6),
      key("optimizer.warmup_ratio", in(&OptimizerOptions::warmup_ratio),
          "The warm-up as a part of the run, as in 0.03, rounded up to whole steps. optimizer.warmup_steps and "
          "optimizer.warmup_epochs win over it.")
          .at_most(1),
      key("optimizer.min_lr_ratio", in(&OptimizerOptions::min_lr_ratio),
          "The part of the peak learning rate below which the linear and cosine schedules never go.")
          .at_most(1)
          .known_as({"min_learning_rate_ratio"}),
      choice("optimizer.sync", in(&OptimizerOptions::sync),
             {{"every_step", Sync::kEveryStep}, {"local_sgd", Sync::kLocalSgd}, {"diloco", Sync::kDiLoCo}},
             "How replicas under a lighthouse synchronise. LocalSGD and DiLoCo communicate far less, and change the "
             "result."),
      key("optimizer.sync_every", in(&OptimizerOptions::sync_every),
          "With local_sgd or diloco, the steps that each replica takes alone between exchanges.")
          .at_least(1),
      key("optimizer.outer_lr", in(&OptimizerOptions::outer_lr), "The learning rate of DiLoCo's outer SGD.").above(0),
      key("optimizer.outer_momentum", in(&OptimizerOptions::outer_momentum),
          "The Nesterov momentum of DiLoCo's outer SGD.")
          .below(1),

      choice("parallel.sharding", in(&ParallelOptions::sharding),
             {{"auto", std::nullopt},
              {"no_shard", Strategy::kNoShard},
              {"optim", Strategy::kOptim},
              {"optim_grads", Strategy::kOptimGrads},
              {"optim_grads_params", Strategy::kOptimGradsParams}},
             "The ZeRO stage, from 0 to 3: shard nothing (DDP), the optimizer state, the gradients too, or the weights "
             "too (FSDP's FULL_SHARD).")
          .may_change()
          .known_as({"data_parallel_sharding_strategy"}),
      key("parallel.replicas", in(&ParallelOptions::replicas),
          "Hybrid sharding (HSDP): the number of copies of the model, each sharded over an equal group of the ranks. "
          "auto is 1, or on the GPUs of several hosts the fastest number that fits.")
          .unset_by("auto")
          .at_least(1)
          .may_change(),
      choice("parallel.offload", in(&ParallelOptions::offload),
             {{"auto", std::nullopt}, {"none", Offload::kNone}, {"cpu", Offload::kCpu}, {"disk", Offload::kDisk}},
             "CPU or NVMe offload: where weights, gradients and optimizer state are kept between uses.")
          .may_change(),
      choice("parallel.offload_activations", in(&ParallelOptions::offload_activations),
             {{"auto", std::nullopt}, {"none", Offload::kNone}, {"cpu", Offload::kCpu}, {"disk", Offload::kDisk}},
             "Where each layer's input waits for the backward pass. auto offloads them only if recomputation is not "
             "enough.")
          .may_change(),
      key("parallel.offload_dir", in(&ParallelOptions::offload_dir),
          "The folder for offload to disk. auto is the output folder.")
          .unset_by("auto")
          .may_change(),
      key("parallel.memory_limit", in(&ParallelOptions::memory_limit),
          "The memory that a rank may use, as in 6GiB. On a GPU this is device memory. auto is the rank's share of "
          "what is free.")
          .unset_by("auto")
          .size()
          .may_change(),
      key("parallel.bucket_size", in(&ParallelOptions::bucket_size),
          "The largest collective, as a number of elements or as their size in fp32. auto is 16MiB on CPUs, and a "
          "whole layer on GPUs.")
          .unset_by("auto")
          .size(/*bytes_per_count=*/4)
          .may_change(),
      key("parallel.average_in_collective", in(&ParallelOptions::average_in_collective),
          "Whether the reduction divides by the step's token count. Otherwise the loss is divided first.")
          .may_change(),
      choice("parallel.reduce_dtype", in(&ParallelOptions::reduce_dtype),
             {{"fp32", Precision::kFp32}, {"bf16", Precision::kBf16}},
             "The type in which gradients are sent for reduction. CPUs sum them in fp32, and GPUs in this type.")
          .may_change(),
      choice(
          "parallel.gather_dtype", in(&ParallelOptions::gather_dtype),
          {{"auto", std::nullopt}, {"fp32", GatherType::kFp32}, {"bf16", GatherType::kBf16}, {"fp8", GatherType::kFp8}},
          "The type in which weights are all-gathered. auto is the matmuls' type.")
          .may_change(),
      key("parallel.reshard_after_forward", in(&ParallelOptions::reshard_after_forward),
          "Whether a layer's gathered weights are freed after each use. Otherwise they stay until the update.")
          .may_change(),
      key("parallel.hold_weights", in(&ParallelOptions::hold_weights),
          "Whether a rank holds all the weights while it samples text, so that they are gathered or read once and not "
          "for each token. auto holds them if they fit in parallel.memory_limit.")
          .unset_by("auto")
          .may_change(),
      key("parallel.overlap", in(&ParallelOptions::overlap), "Whether communication and offload overlap with compute.")
          .may_change(),
      key("parallel.fuse_grad_accumulation", in(&ParallelOptions::fuse_grad_accumulation),
          "Whether matmuls accumulate weight gradients directly in the gradient buffer.")
          .may_change(),
      key("parallel.keep_whole", in(&ParallelOptions::keep_whole),
          "Tensors that are never sharded: parts of names, patterns with *, or a number N for every tensor of at most "
          "N elements.")
          .unset_by("none")
          .may_change(),

  };
}

std::vector<Key> make_keys() {
  std::vector<Key> all = run_keys();
  for (const std::vector<Key>& more :
       {data_keys(), task_keys(), reward_keys(), model_keys(), report_keys(), fault_tolerance_keys()})
    all.insert(all.end(), more.begin(), more.end());
  constexpr std::array<std::string_view, 11> kSections = {"",          "data",       "train",          "objective",
                                                          "optimizer", "lora",       "eval",           "report",
                                                          "parallel",  "checkpoint", "fault_tolerance"};
  std::ranges::stable_sort(all, {}, [&](const Key& key) { return std::ranges::find(kSections, key.section()); });
  return all;
}

}  // namespace

std::span<const Key> keys() {
  static const std::vector<Key> table = make_keys();
  return table;
}

}  // namespace shardtune::recipe
