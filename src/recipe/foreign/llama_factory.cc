// LLaMA-Factory's configs, but for their data. Each default is LLaMA-Factory's.
#include "recipe/foreign/llama_factory.h"

#include "recipe/foreign/trainer.h"

namespace shardtune::recipe::foreign {
namespace {

// Each is refused unless it is off.
constexpr std::string_view kFactoryMethods =
    "use_galore use_apollo use_badam use_adam_mini use_llama_pro use_dft_loss use_asft_loss use_eaft_loss "
    "pissa_init pissa_convert shift_attn mixture_of_depths rope_scaling label_smoothing_factor "
    "pref_bco_weight ld_alpha ref_model_adapters ref_model_quantization_bit freeze_language_model kt_use_lora_experts";

constexpr std::string_view kFactorySettings =
    "galore_* apollo_* badam_* asft_* eaft_* pissa_* oft_* module_dropout ppo_* reward_model* kto_* pref_* "
    "dpo_label_smoothing simpo_gamma ref_model freeze_* image_* video_* audio_* use_audio_in_video crop_to_patches "
    "media_dir lora_* loraplus_* additional_target use_rslora use_dora create_new_adapter adapter_folder "
    "quantization_* "
    "double_quantization";

constexpr std::string_view kFactorySpeedAndMemory =
    "flash_attn use_unsloth* enable_liger_kernel use_liger_kernel liger_kernel_config use_v1_kernels use_reentrant_gc "
    "upcast_* offload_folder use_kv_cache use_cache use_kt kt_* use_mca use_hyper_parallel hyper_parallel_args "
    "parallelism_config master_addr master_port placement_strategy per_device_eval_batch_size eval_accumulation_steps "
    "eval_do_concat_batches eval_use_gather_object batch_eval_metrics prediction_loss_only bf16_full_eval "
    "fp16_full_eval length_column_name label_names";

constexpr std::string_view kOtherCommands =
    "infer_* vllm_* sglang_* export_* do_sample temperature top_p top_k num_beams eval_num_beams max_length "
    "max_new_tokens repetition_penalty length_penalty skip_special_tokens generation_* sortish_sampler";

constexpr std::string_view kFactoryReports =
    "plot_loss print_param_status disable_tqdm project debug skip_memory_metrics enable_torch_profiler "
    "profile_modules compute_accuracy do_eval eval_delay eval_on_each_dataset";

void refuse_other_reference(Translation& keys) {
  if (Value& reference = keys("ref_model"); reference.is_set() && !reference.is(keys("model_name_or_path").text()))
    reference.refuse("the reference is the model that the run starts from; remove it");
}

void translate_factory_kto(Translation& keys, Value& stage) {
  note_kto_estimate(stage.to("objective.name", "kto"));
  keys("pref_beta").or_else("0.1").to("objective.beta");
  keys("kto_chosen_weight").to("objective.desirable_weight");
  keys("kto_rejected_weight").to("objective.undesirable_weight");
  keys("pref_ftx").only_off("kto adds no cross-entropy; remove it");
  refuse_other_reference(keys);
}

FactoryStage translate_stage(Translation& keys) {
  if (Value& trains = keys("do_train").or_else("false").honoured("it trains"); !trains.flag())
    trains.refuse("only recipes that train are read; set it to true, or see `shardtune eval`, `generate` and `export`");
  keys("moe_aux_loss_coef").to("objective.router_weight");
  Value& stage = keys("stage").or_else("sft");
  if (stage.is("kto")) {
    translate_factory_kto(keys, stage);
    return FactoryStage::kUnpaired;
  }
  if (!stage.is("dpo")) {
    stage.to("objective.name", {{"pt", "cross_entropy"}, {"sft", "cross_entropy"}, {"dpo", "dpo"}, {"kto", "kto"}});
    return stage.is("pt") ? FactoryStage::kText : stage.is("rm") ? FactoryStage::kPairs : FactoryStage::kChats;
  }
  stage.honoured("in objective.name");
  Value& loss = keys("pref_loss").or_else("sigmoid");
  loss.to("objective.name",
          {{"sigmoid", "dpo"}, {"hinge", "hinge"}, {"ipo", "ipo"}, {"simpo", "simpo"}, {"orpo", "orpo"}});
  keys("pref_beta").or_else("0.1").to("objective.beta");
  Value& mixed = keys("pref_ftx");
  if (loss.is("orpo")) {
    loss.differs("as in TRL, the cross-entropy includes the prompt, and is a mean over tokens, not over samples");
    if (!mixed.is_off()) mixed.to("objective.nll_weight", fmt::format("{}", 1 + mixed.number()));
  } else if (!mixed.is_off()) {
    mixed.to("objective.nll_weight").differs("that cross-entropy is a mean over tokens, not over samples");
  }
  if (loss.is("sigmoid")) keys("dpo_label_smoothing").to("objective.label_smoothing");
  if (loss.is("simpo")) keys("simpo_gamma").or_else("0.5").to("objective.gamma");
  refuse_other_reference(keys);
  return FactoryStage::kPairs;
}

void translate_lora(Translation& keys, Value& type, FactoryStage stage) {
  Value& rank = keys("lora_rank").or_else("8").to("lora.rank");
  type.to("lora.rank", rank.text());
  keys("lora_alpha").to("lora.alpha");
  keys("lora_dropout").to("lora.dropout");
  Value& targets = keys("lora_target").or_else("all");
  targets.to("lora.targets", targets.is("all") ? Texts{"all-linear"} : listed_names(targets.entry()));
  Value& whole = keys("additional_target");
  whole.to("lora.modules_to_save", listed_names(whole.entry()));
  keys("use_rslora").to("lora.rslora");
  keys("use_dora").to("lora.dora");
  translate_lora_plus(keys);

  Value& earlier = keys("adapter_name_or_path").no_effect("it is not set");
  const Texts adapters = listed_names(earlier.entry());
  if (adapters.size() > 1 || (!adapters.empty() && keys("create_new_adapter").flag())) {
    earlier.refuse("`shardtune merge` the adapters that are not to be trained, and name the result as the model");
  } else if (!adapters.empty()) {
    Value& folder = keys("adapter_folder").honoured("in lora.init");
    earlier.to("lora.init", folder.is_set() ? adapters[0] + "/" + folder.text() : adapters[0]);
    const bool has_reference = stage == FactoryStage::kUnpaired ||
                               (stage == FactoryStage::kPairs && !keys("pref_loss").is_among("simpo orpo"));
    if (has_reference) earlier.to("objective.reference", "base");
  }

  Value& bits = keys("quantization_bit").no_effect("it is off");
  if (bits.is_off() || bits.is("none")) return;
  if (!bits.is("4")) {
    bits.differs("the base is not quantised; lora.quantize=nf4 keeps it in 4 bits");
    return;
  }
  bits.to("lora.quantize", "nf4");
  for (Value* how : keys.rest_among("quantization_method quantization_type")) {
    how->honoured("in lora.quantize");
    if (!how->is_among("bnb bitsandbytes nf4")) how->differs("the base is kept in bitsandbytes' NF4");
  }
  Value& twice = keys("double_quantization").or_else("true").honoured("in lora.quantize");
  if (twice.flag()) twice.differs("NF4's scales are kept in fp32");
}

// Returns whether it has adapters.
bool translate_model(Translation& keys, FactoryStage stage) {
  keys("model_name_or_path").to("model");
  keys("model_revision").to("revision");
  keys("output_dir").to("output");
  keys("train_from_scratch").to("train.from_scratch");
  Value& type = keys("finetuning_type").or_else("lora");
  if (type.is("lora")) {
    translate_lora(keys, type, stage);
    return true;
  }
  if (type.is("freeze")) {
    type.refuse("name the modules that are not trained in train.freeze, as in [embed_tokens,layers.0]", "train.freeze");
  } else {
    type.to("lora.rank", {{"full", "0"}, {"lora", "0"}});
  }
  keys("adapter_name_or_path").only_off("`shardtune merge` it, and name the result as the model");
  return false;
}

void translate_other_factory_keys(Translation& keys) {
  if (Value& keeps = keys("disable_gradient_checkpointing").no_effect("it is off"); keeps.flag())
    keeps.to("train.recompute", "false");
  for (Value* cpu : keys.rest_among("use_cpu no_cuda")) cpu->to("device", cpu->flag() ? "cpu" : "auto");
  for (Value* value : keys.rest_among("predict_with_generate do_predict")) {
    value->no_effect("it is off");
    if (value->flag()) value->differs("validation gives the loss; eval.metrics scores generated answers");
  }
  for (Value* value : keys.rest_among("data_seed train_sampling_strategy average_tokens_across_devices")) {
    value->no_effect("it is as here");
    if (value->is_set() && !value->is_among("random true True"))
      value->differs("`seed` decides the order of samples, and every trained token of a step weighs the same");
  }
  for (Value* token : keys.rest_among("hf_hub_token")) {
    token->no_effect("it is not set");
    if (token->is_set()) token->differs("the token is that of HF_TOKEN or of `hf auth login`");
  }
  for (Value* value : keys.rest_among(kFactoryMethods)) value->only_off("it is not offered; remove it");
  for (Value* value : keys.rest_among(kFactorySettings)) value->no_effect("the method that it is for is not used");
  for (Value* value : keys.rest_among(kFactorySpeedAndMemory)) value->no_effect("it tunes speed or memory");
  for (Value* value : keys.rest_among(kOtherCommands)) value->no_effect("it is not for training");
  for (Value* value : keys.rest_among(kFactoryReports)) value->no_effect("it concerns LLaMA-Factory's reports");
  for (Value* value : keys.rest_among("cache_dir ms_hub_token om_hub_token"))
    value->no_effect("HF_HOME holds the Hub's files");
  for (Value* value : keys.rest_among("overwrite_output_dir save_on_each_node enable_jit_checkpoint ignore_data_skip "
                                      "restore_callback_states_from_checkpoint"))
    value->no_effect("the same command continues an unfinished run");
}

}  // namespace

void translate_llama_factory(Translation& keys, int ranks) {
  const FactoryStage stage = translate_stage(keys);
  const bool has_adapter = translate_model(keys, stage);
  const bool validates = translate_llama_factory_data(keys, stage);
  keys("learning_rate").or_else("5e-5");
  keys("bf16").or_else("false");
  translate_trainer(keys, {.batch = keys("per_device_train_batch_size").or_else("8"),
                           .epochs = keys("num_train_epochs").or_else("3"),
                           .optimizer = keys("optim").or_else("adamw_torch_fused"),
                           .schedule = keys("lr_scheduler_type").or_else("linear"),
                           .warmup_ratio = keys("warmup_ratio"),
                           .ranks = ranks,
                           .has_adapter = has_adapter,
                           .validates = validates});
  translate_other_factory_keys(keys);
}

}  // namespace shardtune::recipe::foreign
