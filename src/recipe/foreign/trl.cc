// Each default is TRL's.
#include "recipe/foreign/trl.h"

#include <algorithm>

#include "base/error.h"
#include "recipe/foreign/grpo_keys.h"
#include "recipe/foreign/trainer.h"

namespace shardtune::recipe::foreign {
namespace {

constexpr std::string_view kTrlSpeedAndMemory =
    "attn_implementation use_liger_kernel liger_kernel_config activation_offloading pad_to_multiple_of padding_value "
    "dataset_num_proc precompute_ref_* ignore_bias_buffers bnb_4bit_quant_storage per_device_eval_batch_size "
    "eval_accumulation_steps dtype torch_dtype use_cache disable_tqdm do_train do_eval overwrite_output_dir "
    "generate_during_eval";

// TRL takes the method from the command, so a file shows it only by the keys that it happens to have.
std::string method_of(Translation& keys) {
  if (Value& named = keys("objective.name"); named.is_set()) {
    if (named.is_among("grpo kto orpo")) return named.to("objective.name").text();
    throw InputError("{}: TRL's configs are read for grpo, kto and orpo; for {} write a recipe of shardtune's own",
                     named.entry().place, named.text());
  }
  for (const auto& [path, method] : Words{{"reward_funcs", "grpo"},
                                          {"num_generations", "grpo"},
                                          {"desirable_weight", "kto"},
                                          {"undesirable_weight", "kto"}}) {
    if (Value& sign = keys(std::string(path)); sign.is_set()) {
      sign.to("objective.name", method);
      return std::string(method);
    }
  }
  throw InputError("{}: a config of TRL's does not name its trainer; add objective.name=grpo, kto or orpo",
                   keys("model_name_or_path").entry().place);
}

void translate_trl_preference(Translation& keys, const std::string& method) {
  keys("beta").or_else("0.1").to("objective.beta");
  keys("max_length").or_else("1024").to("data.max_length");
  for (Value* value : keys.rest_among("max_prompt_length max_completion_length")) {
    value->no_effect("it is not set");
    if (value->is_set()) value->differs("only max_length cuts a sample");
  }
  if (method != "kto") return;
  keys("desirable_weight").to("objective.desirable_weight");
  keys("undesirable_weight").to("objective.undesirable_weight");
  Value& loss = keys("loss_type").or_else("kto").honoured("in objective.name");
  if (!loss.is("kto")) loss.refuse("it is not offered; choose kto");
  note_kto_estimate(loss);
  keys("sync_ref_model").only_off("the reference is the model that the run starts from; remove it");
  for (Value* value : keys.rest_among("ref_model_*")) value->no_effect("the reference never changes");
}

// Returns whether it has adapters.
bool translate_trl_model(Translation& keys, bool drops_out) {
  keys("model_name_or_path").to("model");
  keys("model_revision").to("revision");
  keys("output_dir").or_else("trainer_output").to("output");
  keys("router_aux_loss_coef").to("objective.router_weight");
  for (Value* value : keys.rest("model_init_kwargs"))
    value->only_off("the model's config.json describes it; remove it");
  Value& adapts = keys("use_peft").or_else("false");
  Value& rank = keys("lora_r").or_else("16");
  adapts.to("lora.rank", adapts.flag() ? rank.text() : "0");
  Value& narrow = keys("load_in_4bit").no_effect("it is off");
  if (adapts.flag()) {
    rank.to("lora.rank");
    keys("lora_alpha").or_else("32").to("lora.alpha");
    translate_lora_dropout(keys("lora_dropout").or_else("0.05"), drops_out);
    Texts targets = keys("lora_target_modules").texts();
    std::ranges::copy(keys("lora_target_parameters").texts(), std::back_inserter(targets));
    if (targets.empty()) targets = {"q_proj", "v_proj"};  // PEFT's choice for Llama and its kin.
    for (const char* path : {"lora_target_parameters", "lora_target_modules"}) keys(path).to("lora.targets", targets);
    keys("lora_modules_to_save").to("lora.modules_to_save");
    keys("use_rslora").to("lora.rslora");
    keys("use_dora").to("lora.dora");
    if (narrow.flag()) {
      narrow.to("lora.quantize", "nf4");
      keys("bnb_4bit_quant_type").or_else("nf4").to("lora.quantize", {{"nf4", "nf4"}});
      if (Value& twice = keys("use_bnb_nested_quant"); twice.flag()) twice.differs("NF4's scales are kept in fp32");
    }
  }
  for (Value* value : {&keys("load_in_8bit").no_effect("it is off"), &narrow}) {
    if (value->flag() && value->assigned("lora.quantize").empty())
      value->differs("the base is not quantised; with LoRA, lora.quantize=nf4 keeps it in 4 bits");
  }
  for (Value* value : keys.rest_among("lora_* use_rslora use_dora bnb_4bit_quant_type use_bnb_nested_quant"))
    value->no_effect("use_peft and load_in_4bit decide");
  return adapts.flag();
}

// Returns whether any rows are validated on.
bool translate_trl_data(Translation& keys) {
  note_plain_texts(keys("dataset_name").to("data.train"));
  keys("dataset_config").to("data.subset");
  keys("dataset_train_split").or_else("train").to("data.split");
  Value& held = keys("dataset_test_split").or_else("test").no_effect("eval_strategy is no");
  const Value& strategy = keys("eval_strategy");
  const bool validates = strategy.is_set() && !strategy.is_among("no false");
  if (validates) held.to("data.validation_split").yields_to("data.validation");
  keys("shuffle_dataset").to("data.shuffle");
  if (Value& streams = keys("dataset_streaming").no_effect("it is off"); streams.flag())
    streams.differs("all rows are fetched and tokenised before step 1");
  for (Value* value : keys.rest_among("data_seed train_sampling_strategy"))
    value->differs("`seed` decides the order of samples");
  return validates;
}

}  // namespace

void translate_trl(Translation& keys, int ranks) {
  const std::string method = method_of(keys);
  const bool is_grpo = method == "grpo";
  Value* generations = nullptr;
  if (is_grpo) {
    keys("beta").or_else("0").to("objective.beta");
    keys("max_prompt_length").to("data.max_length");
    if (Value& limit = keys("max_prompt_length"); limit.is_set()) limit.differs("a longer prompt is skipped, not cut");
    keys("reward_model_name_or_path").only_off("reward models are not run; serve it behind objective.reward_command");
    keys("num_generations_eval").only_off("it is not offered; remove it");
    generations = &translate_grpo(keys, "");
  } else {
    translate_trl_preference(keys, method);
  }
  Value& no_dropout = keys("disable_dropout").or_else(is_grpo ? "false" : "true").honoured("in lora.dropout");
  const bool has_adapter = translate_trl_model(keys, !no_dropout.flag());
  const bool validates = translate_trl_data(keys);
  keys("learning_rate").or_else("1e-6");
  translate_trainer(keys, {.batch = keys("per_device_train_batch_size").or_else("8"),
                           .epochs = keys("num_train_epochs").or_else("3"),
                           .optimizer = keys("optim").or_else("adamw_torch_fused"),
                           .schedule = keys("lr_scheduler_type").or_else("linear"),
                           .warmup_ratio = keys("warmup_ratio"),
                           .ranks = ranks,
                           .has_adapter = has_adapter,
                           .validates = validates,
                           .generations = generations});
  for (Value* value : keys.rest_among(kTrlSpeedAndMemory)) value->no_effect("it tunes speed, memory or logs");
}

}  // namespace shardtune::recipe::foreign
