// The schema table. A new key is a member of an options struct, which gives its default, and one entry here.
#include "recipe/key_builder.h"

namespace shardtune::recipe {
namespace {

using data::DataOptions;
using data::Format;
using model::LoraOptions;
using shard::GatherType;
using shard::Offload;
using shard::Strategy;
using step::OptimizerOptions;
using step::Schedule;
using step::Sync;

template <typename T>
Field<T> in(T Recipe::* member) {
  return field(member);
}
template <typename T>
Field<T> in(T DataOptions::* member) {
  return field(&Recipe::data, member);
}
template <typename T>
Field<T> in(T TrainOptions::* member) {
  return field(&Recipe::train, member);
}
template <typename T>
Field<T> in(T OptimizerOptions::* member) {
  return field(&Recipe::optimizer, member);
}
template <typename T>
Field<T> in(T LoraOptions::* member) {
  return field(&Recipe::lora, member);
}
template <typename T>
Field<T> in(T ParallelOptions::* member) {
  return field(&Recipe::parallel, member);
}
template <typename T>
Field<T> in(T CheckpointOptions::* member) {
  return field(&Recipe::checkpoint, member);
}
template <typename T>
Field<T> in(T FaultToleranceOptions::* member) {
  return field(&Recipe::fault_tolerance, member);
}

double automatic_rate(const Recipe& recipe) { return recipe.lora.rank > 0 || !recipe.lora.init.empty() ? 2e-4 : 2e-5; }

double automatic_alpha(const Recipe& recipe) { return 2 * static_cast<double>(recipe.lora.rank); }

// Two keys have two members each.
KeyBuilder validation_key(std::string name, std::string help) {
  const auto get = [](const Recipe& recipe) {
    const DataOptions& data = recipe.data;
    return data.validation_fraction > 0 ? data.validation_fraction : Member<std::string>::load(data.validation);
  };
  const auto set = [](Recipe& recipe, const Setting& setting) {
    recipe.data.validation = std::holds_alternative<std::string>(setting) ? std::get<std::string>(setting) : "";
    recipe.data.validation_fraction = std::holds_alternative<double>(setting) ? std::get<double>(setting) : 0;
  };
  return KeyBuilder(
      {.name = std::move(name), .type = Type::kFileOrFraction, .help = std::move(help), .get = get, .set = set});
}

KeyBuilder betas_key(std::string name, std::string help) {
  const auto get = [](const Recipe& recipe) { return std::vector{recipe.optimizer.beta1, recipe.optimizer.beta2}; };
  const auto set = [](Recipe& recipe, const Setting& setting) {
    recipe.optimizer.beta1 = std::get<std::vector<double>>(setting)[0];
    recipe.optimizer.beta2 = std::get<std::vector<double>>(setting)[1];
  };
  return KeyBuilder(
      {.name = std::move(name), .type = Type::kNumberPair, .help = std::move(help), .get = get, .set = set});
}

std::vector<Key> make_keys() {
  return {
      key("model", in(&Recipe::model), "A Hub id or a model folder."),
      key("revision", in(&Recipe::revision), "The branch, tag or commit of a model on the Hub."),
      key("output", in(&Recipe::output), "The run's folder. auto is runs/<model>-<data>.")
          .unset_by("auto")
          .may_change()
          .known_as({"output_dir"}),
      key("seed", in(&Recipe::seed), "Decides the order of samples and the initial LoRA weights.").at_most(0x1p63),
      choice("device", in(&Recipe::device), {{"auto", std::nullopt}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}},
             "Where to compute. Only `plan` takes cuda.")
          .may_change(),

      key("data.train", in(&DataOptions::train), "The file to train on.").known_as({"dataset"}),
      validation_key("data.validation", "A file to validate on, or the fraction of data.train to hold out for that.")
          .unset_by("none")
          .above(0)
          .below(1),
      choice("data.format", in(&DataOptions::format),
             {{"auto", Format::kAuto},
              {"text", Format::kText},
              {"prompt_answer", Format::kPromptAnswer},
              {"messages", Format::kMessages},
              {"tokens", Format::kTokens}},
             "What a row holds. auto goes by the columns.")
          .unsupported({"alpaca", "sharegpt", "preference"}),
      key("data.prompt", in(&DataOptions::prompt),
          "The prompt's column. auto finds prompt, question, instruction or input, in any case.")
          .unset_by("auto"),
      key("data.answer", in(&DataOptions::answer),
          "The answer's column. auto finds answer, response, output or completion, in any case.")
          .unset_by("auto"),
      key("data.template", in(&DataOptions::chat_template),
          "A .jinja file with a chat template. auto is the model's own, and none uses no template.")
          .special({"auto", "none"})
          .known_as({"chat_template"}),
      key("data.max_length", in(&DataOptions::max_length), "The most tokens in a sample. A longer one keeps its start.")
          .at_least(2)
          .known_as({"max_seq_len"}),
      key("data.shuffle", in(&DataOptions::shuffle), "Whether to shuffle each epoch. false is file order."),

      key("train.epochs", in(&TrainOptions::epochs), "Passes over the data.")
          .at_least(1)
          .may_change()
          .known_as({"num_train_epochs"}),
      key("train.steps", in(&TrainOptions::steps),
          "Optimizer steps. Wins over train.epochs, and repeats the data as needed.")
          .unset_by("none")
          .at_least(1)
          .may_change()
          .known_as({"max_steps"}),
      key("train.batch", in(&TrainOptions::batch), "Samples in one optimizer step, over all ranks and replicas.")
          .at_least(1)
          .known_as({"batch_size"}),
      key("train.micro_batch_tokens", in(&TrainOptions::micro_batch_tokens),
          "Tokens that a rank computes at once. Changes memory and speed, not the result.")
          .may_change()
          .unset_by("auto")
          .at_least(1),
      key("train.micro_batches_per_pass", in(&TrainOptions::micro_batches_per_pass),
          "Micro-batches that one gather or disk read of a layer serves. More take more memory, but little with "
          "recompute.")
          .unset_by("auto")
          .at_least(1)
          .may_change(),
      choice(
          "train.precision", in(&TrainOptions::precision),
          {{"auto", std::nullopt}, {"fp32", Precision::kFp32}, {"bf16", Precision::kBf16}, {"int8", Precision::kInt8}},
          "The type of the matrix products. auto trains in bf16 on a CPU that has instructions for it, and is "
          "otherwise fp32. int8 is for LoRA: the frozen weights' products run in 8 bits."),
      choice("train.kernels", in(&TrainOptions::kernels),
             {{"auto", std::nullopt}, {"tuned", KernelChoice::kTuned}, {"portable", KernelChoice::kPortable}},
             "The tuned CPU kernels, or the portable ones that they are tested against.")
          .may_change(),
      key("train.recompute", in(&TrainOptions::recompute),
          "Whether to keep only each layer's input, and run the layer again in the backward pass. Less memory, more "
          "time.")
          .unset_by("auto")
          .may_change()
          .known_as({"gradient_checkpointing"}),
      key("train.from_scratch", in(&TrainOptions::from_scratch),
          "Whether to start from random weights instead of the model's."),
      key("train.clip", in(&OptimizerOptions::clip), "The limit on the norm of the whole gradient. 0 is off.")
          .known_as({"max_grad_norm"}),
      key("train.eval_every", in(&TrainOptions::eval_every),
          "Steps between validations. Validation also runs before step 1 and at the end; with 0, only then.")
          .unset_by("auto"),
      choice("train.save_dtype", in(&TrainOptions::save_dtype),
             {{"auto", std::nullopt}, {"fp32", SaveType::kFp32}, {"bf16", SaveType::kBf16}, {"fp16", SaveType::kFp16}},
             "The type of the saved model. auto is the base model's. Adapters are always fp32."),

      fixed("optimizer.name", {"adamw"}, "The optimizer."),
      key("optimizer.lr", in(&OptimizerOptions::lr), "The peak learning rate. auto is 2e-5, or 2e-4 with LoRA.")
          .derived(automatic_rate)
          .known_as({"learning_rate"}),
      betas_key("optimizer.betas", "The decay rates of AdamW's two moments.").below(1),
      key("optimizer.eps", in(&OptimizerOptions::eps), "Added to the root of AdamW's second moment.").above(0),
      key("optimizer.weight_decay", in(&OptimizerOptions::weight_decay), "Decoupled decay of every trained tensor."),
      choice("optimizer.schedule", in(&OptimizerOptions::schedule),
             {{"constant", Schedule::kConstant}, {"linear", Schedule::kLinear}, {"cosine", Schedule::kCosine}},
             "How the learning rate falls after the warm-up."),
      key("optimizer.warmup_steps", in(&OptimizerOptions::warmup_steps),
          "Steps over which the learning rate rises from 0."),
      choice("optimizer.sync", in(&OptimizerOptions::sync),
             {{"every_step", Sync::kEveryStep}, {"local_sgd", Sync::kLocalSgd}, {"diloco", Sync::kDiLoCo}},
             "What replicas under a lighthouse exchange. local_sgd and diloco send far less, and change the result."),
      key("optimizer.sync_every", in(&OptimizerOptions::sync_every),
          "With local_sgd or diloco, the steps that each replica takes alone between exchanges.")
          .at_least(1),
      key("optimizer.outer_lr", in(&OptimizerOptions::outer_lr), "The learning rate of DiLoCo's outer SGD.").above(0),
      key("optimizer.outer_momentum", in(&OptimizerOptions::outer_momentum), "Its Nesterov momentum.").below(1),

      key("lora.rank", in(&LoraOptions::rank), "The adapters' rank. 0 trains all weights instead.").known_as({"r"}),
      key("lora.alpha", in(&LoraOptions::alpha), "An adapter's output is scaled by alpha / rank. auto is 2 x rank.")
          .derived(automatic_alpha),
      fixed("lora.dropout", {"0"}, "Dropout on the adapters' input."),
      key("lora.targets", in(&LoraOptions::targets),
          "The modules that get adapters, as in [q_proj,v_proj]. all-linear is every linear layer but the head.")
          .unset_by("all-linear")
          .known_as({"target_modules"}),
      fixed("lora.dora", {"false"}, "Whether to train magnitudes apart from directions (DoRA)."),
      key("lora.init", in(&LoraOptions::init),
          "A PEFT folder to start from. Its rank, alpha and targets replace the recipe's.")
          .unset_by("none"),

      choice("parallel.sharding", in(&ParallelOptions::sharding),
             {{"auto", std::nullopt},
              {"no_shard", Strategy::kNoShard},
              {"optim", Strategy::kOptim},
              {"optim_grads", Strategy::kOptimGrads},
              {"optim_grads_params", Strategy::kOptimGradsParams}},
             "What the ranks of one copy divide among themselves: nothing, optimizer state, gradients too, or weights "
             "too.")
          .may_change()
          .known_as({"data_parallel_sharding_strategy"}),
      key("parallel.replicas", in(&ParallelOptions::replicas),
          "Copies of the model, each sharded over an equal part of the ranks.")
          .at_least(1)
          .may_change(),
      choice("parallel.offload", in(&ParallelOptions::offload),
             {{"auto", std::nullopt}, {"none", Offload::kNone}, {"cpu", Offload::kCpu}, {"disk", Offload::kDisk}},
             "Where weights, gradients and optimizer state are kept between uses.")
          .may_change(),
      key("parallel.offload_dir", in(&ParallelOptions::offload_dir),
          "The folder for offload to disk. auto is the output folder.")
          .unset_by("auto")
          .may_change(),
      key("parallel.memory_limit", in(&ParallelOptions::memory_limit),
          "The memory that a rank may use, as in 6GiB. auto is its share of what is free.")
          .unset_by("auto")
          .size()
          .may_change(),
      key("parallel.bucket_size", in(&ParallelOptions::bucket_size),
          "The most in one collective: a number of elements, or the size that they have in fp32.")
          .size(/*bytes_per_count=*/4)
          .may_change(),
      key("parallel.average_in_collective", in(&ParallelOptions::average_in_collective),
          "Whether the reduction divides by the step's token count. Otherwise the loss is divided first.")
          .may_change(),
      choice("parallel.reduce_dtype", in(&ParallelOptions::reduce_dtype),
             {{"fp32", Precision::kFp32}, {"bf16", Precision::kBf16}},
             "The type in which gradients travel. They are summed in fp32.")
          .may_change(),
      choice(
          "parallel.gather_dtype", in(&ParallelOptions::gather_dtype),
          {{"auto", std::nullopt}, {"fp32", GatherType::kFp32}, {"bf16", GatherType::kBf16}, {"fp8", GatherType::kFp8}},
          "The type in which weights travel. auto is the one that the products use.")
          .may_change(),
      key("parallel.reshard_after_forward", in(&ParallelOptions::reshard_after_forward),
          "Whether a layer's whole weights are dropped after each use. Otherwise they stay until the update.")
          .may_change(),
      key("parallel.overlap", in(&ParallelOptions::overlap), "Whether transfers run while the model computes.")
          .may_change(),
      key("parallel.fuse_grad_accumulation", in(&ParallelOptions::fuse_grad_accumulation),
          "Whether products write weight gradients straight into the buffer that gathers them.")
          .may_change(),
      key("parallel.keep_whole", in(&ParallelOptions::keep_whole),
          "Tensors that are never sharded: parts of names, patterns with *, or a number for all with at most so many "
          "elements.")
          .unset_by("none")
          .may_change(),

      key("checkpoint.every", in(&CheckpointOptions::every),
          "Steps between checkpoints. auto is about ten minutes, and 0 is never. Otherwise the last step is saved too.")
          .unset_by("auto")
          .may_change()
          .known_as({"save_steps"}),
      key("checkpoint.keep", in(&CheckpointOptions::keep), "How many checkpoints to keep.").at_least(1).may_change(),
      key("checkpoint.resume", in(&CheckpointOptions::resume),
          "A checkpoint folder to continue from. auto is the output's newest, and none starts at step 1.")
          .special({"auto", "none"})
          .may_change(),

      key("fault_tolerance.lighthouse", in(&FaultToleranceOptions::lighthouse),
          "Makes the run one replica of the job that meets at this lighthouse. none leaves that to TORCHFT_LIGHTHOUSE.")
          .unset_by("none")
          .address()
          .may_change(),
      key("fault_tolerance.replica", in(&FaultToleranceOptions::replica),
          "This replica's name in logs. auto is REPLICA_GROUP_ID, or else the names of the host and the output.")
          .unset_by("auto")
          .may_change(),
      key("fault_tolerance.min_replicas", in(&FaultToleranceOptions::min_replicas),
          "The fewest replicas that may take a step.")
          .at_least(1)
          .may_change(),
      key("fault_tolerance.timeout", in(&FaultToleranceOptions::timeout_ms),
          "How long a replica, or under --max-restarts a rank, may be silent before it counts as lost. A slow step, "
          "save or heal is not silence.")
          .duration()
          .at_least(100)
          .may_change(),
      key("fault_tolerance.give_up", in(&FaultToleranceOptions::give_up_ms),
          "How long a replica waits for a quorum before it saves and exits 1.")
          .duration()
          .at_least(100)
          .may_change(),
  };
}

}  // namespace

std::span<const Key> keys() {
  static const std::vector<Key> table = make_keys();
  return table;
}

}  // namespace shardtune::recipe
