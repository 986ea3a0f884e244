// DeepSpeed's JSON file.
#include "base/error.h"
#include "base/json.h"
#include "base/untrusted_json.h"
#include "recipe/foreign/sharding_keys.h"
#include "recipe/foreign/trackers.h"

namespace shardtune::recipe::foreign {
namespace {

const std::string kTop = "deepspeed.";
const std::string kZero = "deepspeed.zero_optimization.";

// transformers fills in `auto` from its own settings.
bool decides(Value& value) {
  if (value.is("auto")) value.no_effect("auto leaves it to the recipe");
  if (!value.is_set()) value.no_effect("it is not set");
  return value.is_set() && !value.is("auto");
}

void copy(Value& value, const std::string& key) {
  if (decides(value)) value.to(key);
}

void translate_offload(Translation& keys) {
  Value& weights = keys(kZero + "offload_param.device");
  Value& state = keys(kZero + "offload_optimizer.device");
  Value& old_name = keys(kZero + "cpu_offload");
  const bool to_disk = weights.is("nvme") || state.is("nvme");
  const bool to_host = weights.is("cpu") || state.is("cpu") || old_name.flag();
  const char* const native = to_disk ? "disk" : to_host ? "cpu" : "none";
  for (Value* device : {&weights, &state}) {
    if (decides(*device)) device->to("parallel.offload", {{"none", native}, {"cpu", native}, {"nvme", native}});
    if ((to_disk || to_host) && !weights.is(state.entry().text()) && device->is_given())
      device->honoured("which moves weights, gradients and optimizer state together");
  }
  if (decides(old_name)) old_name.to("parallel.offload", native);
  for (const std::string block : {"offload_param", "offload_optimizer"}) {
    if (keys(kZero + block + ".device").is("nvme")) copy(keys(kZero + block + ".nvme_path"), "parallel.offload_dir");
    keys.no_effect(kZero + block, {"nvme_path"}, "the device is not nvme");
    keys.no_effect(kZero + block,
                   {"pin_memory", "buffer_count", "buffer_size", "max_in_cpu", "pipeline_read", "pipeline_write",
                    "fast_init", "ratio"},
                   "offload's buffers are planned before step 1");
  }
}

void translate_zero(Translation& keys, int ranks) {
  const bool has_block = !keys.all("deepspeed.zero_optimization").empty();
  Value& stage = keys(kZero + "stage", "0");
  if (has_block && decides(stage)) {
    stage.to("parallel.sharding",
             {{"0", "no_shard"}, {"1", "optim"}, {"2", "optim_grads"}, {"3", "optim_grads_params"}});
  }
  translate_offload(keys);
  copy(keys(kZero + "reduce_bucket_size"), "parallel.bucket_size");
  copy(keys(kZero + "overlap_comm"), "parallel.overlap");
  Value& whole = keys(kZero + "stage3_param_persistence_threshold");
  if (decides(whole) && stage.is("3") && whole.number() >= 1)
    whole.to("parallel.keep_whole", fmt::format("{:.0f}", whole.number()));
  whole.no_effect("it needs stage 3 and a size above 0");
  for (const char* name : {"zero_quantized_weights", "zero_quantized_gradients"}) {
    Value& quantised = keys(kZero + name);
    quantised.no_effect("it is off");
    if (quantised.flag())
      quantised.differs("nothing is quantised; parallel.gather_dtype=fp8 and parallel.reduce_dtype=bf16 send less");
  }
  Value& group = keys(kZero + "mics_shard_size");
  if (decides(group) && group.number() > 0 && ranks % group.count() == 0)
    group.to("parallel.replicas", std::to_string(ranks / group.count()));
  keys.no_effect(
      "deepspeed.zero_optimization",
      {"allgather_partitions", "allgather_bucket_size", "reduce_scatter", "contiguous_gradients",
       "round_robin_gradients", "sub_group_size", "stage3_prefetch_bucket_size", "stage3_max_live_parameters",
       "stage3_max_reuse_distance", "stage3_model_persistence_threshold", "zero_hpz_partition_size", "mics_shard_size",
       "mics_hierarchical_params_gather", "memory_efficient_linear", "ignore_unused_parameters",
       "use_multi_rank_bucket_allreduce", "max_live_parameters", "max_reuse_distance"},
      "transfers are planned before step 1");
  keys.no_effect("deepspeed.zero_optimization",
                 {"stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save",
                  "gather_16bit_weights_on_model_save", "elastic_checkpoint", "load_from_fp32_weights"},
                 "the result is always whole, and a checkpoint resumes on any ranks");
}

void translate_batch(Translation& keys, int ranks) {
  Value& total = keys(kTop + "train_batch_size");
  Value& each = keys(kTop + "train_micro_batch_size_per_gpu");
  Value& steps = keys(kTop + "gradient_accumulation_steps", "1");
  if (decides(total)) {
    total.to("train.batch");
  } else if (decides(each) && decides(steps)) {
    const std::string batch = std::to_string(each.count() * steps.count() * ranks);
    each.to("train.batch", batch);
    steps.to("train.batch", batch);
  } else if (decides(each)) {
    each.differs("train.batch is the whole step; set it to this times the ranks and the steps of accumulation");
  } else if (decides(steps) && steps.count() > 1) {
    steps.differs("train.batch is the whole step, and is not multiplied by this; raise it");
  }
  for (Value* part : {&each, &steps}) part->no_effect("train.batch is the whole step, however it is divided");
}

void translate_optimizer(Translation& keys) {
  const std::string own = kTop + "optimizer.params.";
  Value& type = keys(kTop + "optimizer.type");
  if (type.is_set()) {
    Value& mode = keys(own + "adam_w_mode", "true");
    const char* const adam = mode.flag() ? "adamw" : "adam";
    type.to("optimizer.name", {{"Adam", adam}, {"adam", adam}, {"AdamW", "adamw"}, {"adamw", "adamw"}});
    mode.honoured("in optimizer.name");
    for (const std::string name : {"lr", "betas", "eps", "weight_decay"}) copy(keys(own + name), "optimizer." + name);
    keys.no_effect({own + "torch_adam"}, "it chooses a kernel");
  }
  Value& schedule = keys(kTop + "scheduler.type");
  if (!schedule.is_set()) return;
  const std::string part = kTop + "scheduler.params.";
  schedule
      .to("optimizer.schedule", {{"WarmupLR", "constant"}, {"WarmupDecayLR", "linear"}, {"WarmupCosineLR", "cosine"}})
      .differs("the rate rises in a straight line from 0, and any decay ends with the run");
  copy(keys(part + "warmup_num_steps", "1000"), "optimizer.warmup_steps");
  copy(keys(part + "warmup_max_lr"), "optimizer.lr");
  copy(keys(part + "cos_min_ratio"), "optimizer.min_lr_ratio");
  for (const char* name : {"warmup_min_lr", "warmup_min_ratio", "warmup_type", "total_num_steps"}) {
    if (Value& value = keys(part + name); decides(value)) value.differs("it is not applied; see scheduler.type");
  }
}

void translate_types(Translation& keys) {
  std::vector<Value*> switched_off;
  bool is_narrow = false;
  for (const std::string type : {"fp16", "bf16", "bfloat16"}) {
    Value& enabled = keys(kTop + type + ".enabled");
    is_narrow |= enabled.is("auto") || enabled.flag();
    if (decides(enabled) && !enabled.flag()) switched_off.push_back(&enabled);
    if (decides(enabled) && enabled.flag()) {
      enabled.to("train.precision", "auto").differs("matmuls are bf16 where the hardware has it, and otherwise fp32");
    }
    enabled.no_effect("it is off");
    keys.no_effect({kTop + type}, "the loss is never scaled, and sums are fp32");
  }
  for (Value* off : switched_off) {
    if (!is_narrow) off->to("train.precision", "fp32");
  }
  if (Value& type = keys(kTop + "communication_data_type"); decides(type))
    type.to("parallel.reduce_dtype", {{"fp32", "fp32"}, {"bf16", "bf16"}, {"bfp16", "bf16"}});
}

}  // namespace

void load_deepspeed_file(Settings& settings) {
  const Entry* found = settings.find("deepspeed");
  if (found == nullptr || found->texts.empty()) return;
  const Entry file = *found;
  if (std::error_code unreadable; !fs::is_regular_file(file.text(), unreadable))
    throw InputError("{}: deepspeed is '{}', which is no file; name a JSON file", file.place, file.text());
  // Keys that are given beside the file win over it.
  std::vector<Entry> beside;
  for (const Entry* entry : settings.under("deepspeed")) beside.push_back(*entry);
  settings.erase("deepspeed");
  settings.add({.path = "deepspeed", .place = file.text(), .is_override = file.is_override},
               read_settings(file.text()));
  for (const Entry& entry : beside) settings.put(entry);
}

void translate_deepspeed(Translation& keys, int ranks) {
  if (keys.all("deepspeed").empty()) return;
  keys("deepspeed").no_effect("it is not set");
  translate_zero(keys, ranks);
  translate_batch(keys, ranks);
  translate_optimizer(keys);
  translate_types(keys);
  copy(keys(kTop + "gradient_clipping"), "train.clip");
  translate_deepspeed_tracker(keys);
  keys.no_effect("deepspeed",
                 {"steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler",
                  "comms_logger", "comms_config", "monitor_config", "tensorboard", "wandb", "csv_monitor", "comet"},
                 "the run writes metrics.jsonl and TensorBoard events");
  keys.no_effect("deepspeed",
                 {"aio", "activation_checkpointing", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer",
                  "prescale_gradients", "gradient_predivide_factor", "data_types", "checkpoint"},
                 "it tunes DeepSpeed's own machinery");
}

}  // namespace shardtune::recipe::foreign
