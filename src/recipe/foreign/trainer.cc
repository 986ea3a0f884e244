#include "recipe/foreign/trainer.h"

#include <algorithm>
#include <cmath>

#include "recipe/foreign/trackers.h"
#include "recipe/setting.h"

namespace shardtune::recipe::foreign {
namespace {

// One of the two is 0.
struct RunLength {
  double steps = 0;
  double epochs = 0;
};

double number_or(const Value& value, double fallback) {
  return number_within(value.entry().text(), {}).value_or(fallback);
}

bool is_fraction(const Value& value) { return value.is_set() && value.number() > 0 && value.number() < 1; }

RunLength translate_length(Translation& keys, Value& epochs) {
  Value& limit = keys("max_steps").no_effect("the epochs decide");
  const bool is_limited = limit.is_set() && limit.number() > 0;
  if (is_limited) {
    limit.to("train.steps");
    epochs.no_effect("max_steps decides");
  } else {
    epochs.to("train.epochs");
  }
  // Shares of the run follow a native length too.
  const Value& native = keys("train.steps");
  const double steps = number_or(native.is_given() ? native : limit, 0);
  return {.steps = steps, .epochs = steps > 0 ? 0 : number_or(keys("train.epochs"), epochs.number())};
}

void translate_batch(Translation& keys, const TrainerKeys& own) {
  Value& accumulation = keys("gradient_accumulation_steps").or_else("1");
  const std::string batch =
      samples_in_step(keys, own.batch.count() * accumulation.count() * own.ranks, own.generations);
  own.batch.to("train.batch", batch).honoured(fmt::format("for {} rank{}", own.ranks, own.ranks == 1 ? "" : "s"));
  accumulation.to("train.batch", batch);
  keys("dataloader_drop_last").to("data.drop_last");
  keys("seed").or_else("42").to("seed");
  for (Value* value : keys.rest_among("group_by_length")) {
    value->no_effect("it is off");
    if (value->flag()) value->differs("a step's samples are drawn whatever their lengths, and are never padded");
  }
  for (Value* value : keys.rest_among("auto_find_batch_size")) value->no_effect("a step is divided as memory allows");
}

void translate_optimizer(Translation& keys, const TrainerKeys& own) {
  Value& name = own.optimizer;
  if (Value* muon = keys("use_muon").flag() ? &keys("use_muon") : name.is_among("muon muon_8bit") ? &name : nullptr) {
    name.no_effect("use_muon decides");
    muon->to("optimizer.name", "muon").to("optimizer.adjust_lr", "match_rms_adamw");
    if (muon->is("muon_8bit")) muon->differs("the momentum is kept in fp32");
  } else if (name.is_among("adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused paged_adamw_32bit optimi_adamw")) {
    name.to("optimizer.name", "adamw");
  } else if (name.is_among("adamw_8bit adamw_bnb_8bit paged_adamw_8bit adamw_torch_8bit adamw_torch_4bit ao_adamw_*")) {
    name.to("optimizer.name", "adamw_8bit").differs("the moments are rounded to 8 bits in shardtune's own way");
  } else if (name.is("sgd")) {
    name.to("optimizer.name", "sgd").to("optimizer.momentum", "0");
  } else {
    name.refuse("choose adamw_torch, adamw_8bit, sgd or muon", "optimizer.name");
  }
  keys("use_muon").no_effect("it is off");
  keys("learning_rate").to("optimizer.lr");
  Value& decay = keys("weight_decay").or_else("0").to("optimizer.weight_decay");
  const bool is_muon = keys("use_muon").flag() || name.is_among("muon muon_8bit");  // Which decays them there too.
  if (decay.number() > 0 && !own.has_adapter && !is_muon) decay.differs("norms and biases decay too");
  Value& first = keys("adam_beta1").or_else("0.9");
  Value& second = keys("adam_beta2").or_else("0.999");
  for (Value* beta : {&first, &second}) beta->to("optimizer.betas", Texts{first.text(), second.text()});
  keys("adam_epsilon").to("optimizer.eps");
  keys("max_grad_norm").or_else("1").to("train.clip");
  keys("neftune_noise_alpha").to("train.neftune");
  for (Value* value : keys.rest_among("optim_args optim_target_modules"))
    value->only_off("it is not offered; remove it");
}

void translate_schedule(Translation& keys, const TrainerKeys& own) {
  own.schedule.to("optimizer.schedule", {{"cosine", "cosine"},
                                         {"cosine_with_min_lr", "cosine"},
                                         {"linear", "linear"},
                                         {"constant", "constant"},
                                         {"constant_with_warmup", "constant"}});
  for (Value* lowest : keys.rest_among("lr_scheduler_kwargs.min_lr_rate cosine_min_lr_ratio")) {
    lowest->to("optimizer.min_lr_ratio");
    if (lowest->is_set()) lowest->differs("the rate falls towards 0, and stays at this floor once it gets there");
  }
  for (Value* value : keys.rest("lr_scheduler_kwargs")) value->only_off("it is not offered; remove it");

  Value& steps = keys("warmup_steps").no_effect("there is no warm-up, or warmup_ratio decides");
  own.warmup_ratio.no_effect("there is no warm-up, or warmup_steps decides");
  if (own.schedule.is("constant")) return;  // Only constant_with_warmup has one.
  Value& warmup = number_or(steps, 0) > 0 || !own.warmup_ratio.is_set() ? steps : own.warmup_ratio;
  if (!warmup.is_set()) return;
  if (&warmup == &steps && !is_fraction(steps)) {
    steps.to("optimizer.warmup_steps");
  } else {
    warmup.to("optimizer.warmup_ratio").yields_to("optimizer.warmup_steps");
  }
}

void translate_validation(Translation& keys, RunLength length) {
  Value& steps = keys("eval_steps").no_effect("it is not set");
  if (!is_fraction(steps)) {
    steps.to("train.eval_every");
  } else if (length.steps > 0) {
    steps.to("train.eval_every", fmt::format("{:.0f}", std::ceil(steps.number() * length.steps - 1e-6)));
  } else {
    steps.to("train.eval_epochs", fmt::format("{:.6g}", steps.number() * length.epochs))
        .honoured("rounded down to whole steps");
  }
  if (is_fraction(steps)) steps.yields_to("train.eval_every");
  for (Value* strategy : keys.rest_among("eval_strategy evaluation_strategy")) {
    strategy->no_effect("validation runs before step 1, at the end, and as eval_steps says");
    if (strategy->is("epoch")) strategy->to("train.eval_epochs", "1").yields_to("train.eval_every");
  }
  Value& best = keys("load_best_model_at_end").no_effect("it is off");
  if (!best.flag()) return;
  Value& metric = keys("metric_for_best_model").or_else("loss");
  metric.to("eval.best", {{"loss", "loss"}, {"eval_loss", "loss"}});
  best.honoured("in eval.best");
}

// Axolotl's early_stopping_patience, or LLaMA-Factory's early_stopping_steps. Both count validations.
void translate_patience(Translation& keys, bool validates) {
  for (Value* patience : keys.rest_among("early_stopping_patience early_stopping_steps")) {
    patience->no_effect("it is off, or no rows are validated on");
    if (patience->is_off() || !validates) continue;
    const Value& metric = keys("metric_for_best_model");
    if (keys("save_strategy").is_among("no false") || keys("save_steps").is("0")) {
      patience->differs("the run goes to its end, since eval.patience needs checkpoints");
    } else if (metric.is_set() && !metric.is_among("loss eval_loss")) {
      patience->differs("the run goes to its end; give eval.patience, and its metric in eval.best");
    } else {
      patience->to("eval.patience").honoured("and the best step is the result");
    }
  }
  for (Value* value : keys.rest_among("early_stopping_*")) {
    value->no_effect("it is off");
    if (!value->is_off()) value->differs("any improvement counts");
  }
}

void translate_checkpoints(Translation& keys) {
  const std::string by_clock = "checkpoints are about ten minutes apart, unless checkpoint.every gives the steps";
  Value& strategy = keys("save_strategy").no_effect("save_steps or checkpoint.every decides");
  Value& steps = keys("save_steps").no_effect("save_strategy decides");
  if (strategy.is_among("no false")) {
    strategy.to("checkpoint.every", "0");
  } else if (strategy.is_among("epoch best") || is_fraction(steps)) {
    (is_fraction(steps) ? steps : strategy).differs(by_clock).yields_to("checkpoint.every");
  } else {
    steps.to("checkpoint.every");
  }
  for (Value* often : keys.rest_among("saves_per_epoch")) {
    often->no_effect("it is not set");
    if (often->is_set()) often->differs(by_clock).yields_to("checkpoint.every");
  }
  keys("save_total_limit").to("checkpoint.keep");
  Value& resume = keys("resume_from_checkpoint").no_effect("the same command continues an unfinished run");
  if (!resume.is_off()) resume.differs("a run continues from shardtune's checkpoints, not from the Trainer's");
  for (Value* value : keys.rest_among("save_only_model save_safetensors"))
    value->no_effect("checkpoints are shardtune's own");
}

void translate_precision(Translation& keys) {
  const std::vector<Value*> narrow = keys.rest_among("bf16 fp16 bfloat16 float16 pure_bf16");
  for (Value* value : narrow) {
    value->no_effect("it is off");
    if (value->is_off()) continue;
    value->to("train.precision", "auto");
    if (!value->is("auto")) value->differs("matmuls are bf16 where the hardware has it, and otherwise fp32");
  }
  if (std::ranges::all_of(narrow, &Value::is_off) && keys("bf16").is_set()) keys("bf16").to("train.precision", "fp32");
  for (Value* fp8 : keys.rest_among("fp8")) {
    if (fp8->flag()) fp8->differs("no matmul is computed in fp8");
  }
  for (Value* value : keys.rest_among("fp8* tf32")) value->no_effect("train.precision decides");
  if (Value& recompute = keys("gradient_checkpointing"); recompute.is_set())
    recompute.to("train.recompute", recompute.is_off() ? "false" : "true");
  for (Value* value : keys.rest_among("gradient_checkpointing*")) value->no_effect("train.recompute decides");
}

void translate_fsdp(Translation& keys) {
  Value& options = keys("fsdp").no_effect("it is off");
  const auto has = [&](std::string_view word) { return options.entry().text().find(word) != std::string::npos; };
  const char* const sharding = has("no_shard")        ? "no_shard"
                               : has("shard_grad_op") ? "optim_grads"
                                                      : "optim_grads_params";
  if (!options.is_off()) options.to("parallel.sharding", sharding);
  if (has("offload")) options.to("parallel.offload", "cpu");
  const std::vector<Value*> settings = keys.rest("fsdp_config");
  if (options.is_off() && !settings.empty() && settings.front()->is_set())
    settings.front()->to("parallel.sharding", sharding);
  for (Value* value : settings) {
    const std::string& path = value->entry().path;
    if (path.ends_with("offload_params") && value->flag()) value->to("parallel.offload", "cpu");
    if (path.ends_with("activation_checkpointing") && value->flag()) value->to("train.recompute", "true");
    if (path.ends_with("reshard_after_forward")) value->to("parallel.reshard_after_forward");
    value->no_effect("layers are sharded and saved in shardtune's own way");
  }
}

void translate_upload(Translation& keys) {
  for (Value* value : keys.rest_among("push_to_hub hub_model_id")) {
    value->no_effect("it is off");
    if (!value->is_off()) value->differs("nothing is uploaded; `shardtune push` does that");
  }
  for (Value* value : keys.rest_among("hub_*")) value->no_effect("nothing is uploaded");
}

}  // namespace

void translate_trainer(Translation& keys, const TrainerKeys& own) {
  const RunLength length = translate_length(keys, own.epochs);
  translate_batch(keys, own);
  translate_optimizer(keys, own);
  translate_schedule(keys, own);
  if (own.validates) translate_validation(keys, length);
  for (Value* value : keys.rest_among("eval_steps eval_strategy evaluation_strategy evals_per_epoch "
                                      "load_best_model_at_end metric_for_best_model greater_is_better"))
    value->no_effect("no rows are validated on, or no step is chosen by them");
  translate_checkpoints(keys);
  translate_patience(keys, own.validates);
  translate_precision(keys);
  translate_fsdp(keys);
  translate_trainer_trackers(keys);
  translate_upload(keys);
  for (Value* value : keys.rest_among("eval_on_start")) value->no_effect("validation always runs before step 1");
  for (Value* value : keys.rest_among("trust_remote_code")) value->no_effect("no model's code is ever run");
  for (Value* value : keys.rest_among("full_determinism")) value->no_effect("a run always repeats bit for bit");
  for (Value* value : keys.rest_among("ddp_* dataloader_* torch_* accelerator_config low_cpu_mem_usage local_rank "
                                      "remove_unused_columns include_* use_ray ray_* resources_per_worker profiler_*"))
    value->no_effect("it tunes PyTorch");
}

std::string samples_in_step(Translation& keys, int64_t sequences, Value* generations) {
  if (generations == nullptr) return std::to_string(sequences);
  if (sequences % generations->count() != 0) {
    generations->refuse(fmt::format("it does not divide a step's {} completions; change the batch or --nproc, or give "
                                    "the number of prompts in train.batch",
                                    sequences),
                        "train.batch");
  }
  const std::string& path = generations->entry().path;
  const std::string prefix = path.substr(0, path.find('.') + 1);
  const auto expect_one_step = [](Value& value, int64_t count) {
    value.honoured("a round of sampling is one step's");
    if (value.is_set() && value.count() != count)
      value.refuse("a round of sampling is one step's; remove it, and raise the batch or objective.updates instead");
  };
  expect_one_step(keys(prefix + "generation_batch_size"), sequences);
  expect_one_step(keys(prefix + "steps_per_generation"), keys("gradient_accumulation_steps").count());
  return std::to_string(std::max<int64_t>(sequences / generations->count(), 1));
}

void translate_lora_dropout(Value& share, bool drops_out) {
  if (drops_out || share.is_off()) {
    share.to("lora.dropout");
  } else {
    share.to("lora.dropout", "0").honoured("as TRL's trainer turns it off");
  }
}

void note_kto_estimate(Value& method) {
  method.differs("the KL estimate mismatches the answers of a whole step, not of one device's batch");
}

void translate_second_rate(Value& value, double rate, const Texts& names) {
  value.to("optimizer.second_lr", fmt::format("{:.6g}", rate)).to("optimizer.second_lr_for", names);
}

void translate_lora_plus(Translation& keys) {
  Value& ratio = keys("loraplus_lr_ratio").no_effect("it is not set");
  if (ratio.is_set()) translate_second_rate(ratio, ratio.number() * keys("learning_rate").number(), {"lora_B"});
  keys("loraplus_lr_embedding").no_effect("the embedding gets no adapter");
}

bool hold_out(Value& size, std::vector<Source>& train) {
  size.no_effect("it is off");
  if (size.is_off()) return false;
  if (size.number() < 1) {
    size.to("data.validation").differs("other rows are held out");
  } else if (const std::string split = train.empty() ? "" : train.front().text_of("split");
             train.size() == 1 && !split.ends_with(']')) {
    train.front().set(size, "split", fmt::format("{}[:-{}]", split, size.count()));
    size.to("data.validation_split", fmt::format("{}[-{}:]", split, size.count()))
        .differs("the last rows are held out, not random ones");
  } else {
    size.refuse("rows are held out of a slice or a mix by their share; give one, as in 0.05");
  }
  return true;
}

void use_own_template(Value& name) {
  name.to("data.template", "auto")
      .differs("the model's own chat template is used, or the plain one if it has none; data.template names another");
}

}  // namespace shardtune::recipe::foreign
