// Axolotl's configs, but for their loss and their data. Each default is Axolotl's.
#include "recipe/foreign/axolotl.h"

#include <algorithm>

#include "recipe/foreign/sharding_keys.h"
#include "recipe/foreign/trainer.h"

namespace shardtune::recipe::foreign {
namespace {

// Each is refused unless it is off.
constexpr std::string_view kOtherMethods =
    "reward_model process_reward_model num_labels center_rewards_coefficient trainer_cls diffusion* qat quantization "
    "model_quantization_config* gptq use_onebitllms quantize_moe_experts use_eaft use_dft use_pose scaling_softmax "
    "s2_attention relora relora_steps jagged_restart_* lisa_n_layers lr_groups lr_quadratic_warmup "
    "cosine_constant_lr_ratio lora_exclude_modules lora_rank_pattern lora_alpha_pattern peft "
    "peft_layers_to_transform peft_layer_replication overrides_of_model_* model_config model_kwargs rope_scaling "
    "cls_model_config shrink_embeddings processor_type dpo_use_weighting dpo_ld_alpha dpo_norm_loss dpo_loss_weights "
    "balance_labels noisy_embedding_alpha merge_lora";

constexpr std::string_view kTheirSettings =
    "trl vllm ebft eaft_* pose_* scaling_softmax_* relora_* lisa_* mixlora_* dion_* qgalore_* adam_beta3 adam_epsilon2 "
    "torchdistx_path lr_div_factor peft_layers_pattern orpo_alpha kto_* label_balance_* processor_kwargs image_* "
    "role_boundaries freeze_mm_modules merge_method nvfp4_merge_aware rl_beta dpo_beta dpo_loss_type "
    "dpo_label_smoothing rpo_alpha cpo_alpha simpo_gamma max_prompt_len";

constexpr std::string_view kSpeedAndMemory =
    "attention attn_implementation flash_* flex_* sdp* xformers_attention sage_attention eager_attention "
    "gemma4_hybrid_attn_impl large_head_attention fused_attn_kernel fa_varlen_* experts_implementation use_kernels "
    "liger_* cut_cross_entropy chunked_cross_entropy* tiled_mlp* llama4_linearized_experts unsloth_* lora_mlp_kernel "
    "lora_qkv_kernel lora_o_kernel lora_embedding_kernel lora_on_cpu lora_fan_in_fan_out lora_fp32_gradients "
    "peft_autocast_adapter_dtype peft_ensure_weight_tying qlora_sharded_model_loading nf4_backend "
    "embeddings_skip_upcast "
    "fp32_norm* selective_checkpointing activation_offloading layer_offloading ple_cpu_offload deepcompile gc_* "
    "max_memory gpu_memory_limit device_map world_size ddp experimental_skip_move_to_device fsdp_version "
    "fsdp_final_state_dict_type dp_shard_size heads_k_stride ring_attn_func eval_batch_size precompute_ref_log_probs "
    "context_parallel expert_parallel* dpo_use_liger_kernel dpo_padding_free dpo_use_logits_to_keep";

constexpr std::string_view kReports =
    "strict debug use_tensorboard use_otel_metrics otel_* gradio_* sync_profiler_* eval_table_* eval_max_new_tokens "
    "eval_causal_lm_metrics bench_* num_generation_samples generation_* dpo_generate_during_eval axolotl_config_path "
    "is_preprocess is_falcon_derived_model is_llama_derived_model is_mistral_derived_model is_qwen_derived_model "
    "total_num_tokens total_supervised_tokens capabilities env_capabilities";

void translate_model(Translation& keys) {
  Value& model = keys("base_model").to("model");
  for (const char* path : {"model_revision", "revision_of_model"}) keys(path).to("revision");
  keys("output_dir").or_else("model-out").to("output");
  keys("reinit_weights").to("train.from_scratch");
  for (Value* other : keys.rest_among("base_model_config tokenizer_config")) {
    other->no_effect("it is the model's");
    if (other->is_set() && !other->is(model.text()))
      other->refuse("copy those files into a folder with the model's weights, and name that in base_model");
  }
  for (Value* type : keys.rest_among("model_type type_of_model")) {
    type->no_effect("the model's config.json describes it");
    if (type->text().find("Classification") != std::string::npos)
      type->refuse("only models that predict tokens are read");
  }
  if (Value& trained = keys("unfrozen_parameters").no_effect("it is not set"); trained.is_set())
    trained.refuse("name the other modules in train.freeze", "train.freeze");
  if (Value& plugins = keys("plugins"); plugins.is_given()) {
    plugins.no_effect("they choose kernels");
    for (const std::string& name : plugins.texts()) {
      if (!name.ends_with(".LigerPlugin") && !name.ends_with(".CutCrossEntropyPlugin") &&
          !name.ends_with(".KernelsPlugin"))
        plugins.refuse(fmt::format("shardtune runs no Python; remove {}", name));
    }
  }
}

void translate_targets(Translation& keys) {
  Value& linear = keys("lora_target_linear").no_effect("it is off");
  Value& names = keys("lora_target_modules");
  Value& parameters = keys("lora_target_parameters").honoured("in lora.targets");
  if (linear.flag()) {
    for (const std::string& name : parameters.texts()) {
      if (name.find("experts") == name.npos)
        parameters.refuse("list the modules in lora_target_modules, in place of lora_target_linear", "lora.targets");
    }
    linear.to("lora.targets", "all-linear");
    names.no_effect("lora_target_linear has them all");
    for (const std::string& name : names.texts()) {
      if (name == "lm_head" || name == "embed_tokens")
        names.differs(fmt::format("{} gets no adapter; lora.modules_to_save trains it in full", name));
    }
  } else if (!names.is_set() && parameters.texts().empty()) {
    names.to("lora.targets", Texts{"q_proj", "v_proj"});  // PEFT's choice for Llama and its kin.
  } else if (names.is_set() && !names.entry().is_list && names.text().find_first_of("\\(|*[") != std::string::npos) {
    names.refuse("list the modules' names in place of a regular expression", "lora.targets");
  } else if (parameters.texts().empty()) {
    names.to("lora.targets");
  } else {
    Texts all = names.texts();
    std::ranges::copy(parameters.texts(), std::back_inserter(all));
    names.honoured("in lora.targets");
    parameters.to("lora.targets", all);
  }
}

void translate_lora(Translation& keys, Value& adapter) {
  Value& rank = keys("lora_r").or_else("8").to("lora.rank");
  adapter.to("lora.rank", {{"lora", rank.text()}, {"qlora", rank.text()}});
  keys("lora_alpha").to("lora.alpha");
  translate_lora_dropout(keys("lora_dropout"), /*drops_out=*/!keys("rl").is_among("kto orpo"));
  translate_targets(keys);
  keys("lora_modules_to_save").to("lora.modules_to_save");
  keys("lora_model_dir").to("lora.init");
  keys("peft_use_dora").to("lora.dora");
  keys("peft_use_rslora").to("lora.rslora");
  for (Value* rows : keys.rest("peft_trainable_token_indices")) rows->to("lora.token_rows");
  Value& start = keys("peft_init_lora_weights").or_else("true").honoured("adapters start as in PEFT");
  if (!start.is_among("true True")) start.refuse("adapters start in PEFT's usual way; remove it");
  translate_lora_plus(keys);
  Value& narrow = keys("load_in_4bit").or_else(adapter.is("qlora") ? "true" : "false");
  narrow.to("lora.quantize", narrow.flag() ? "nf4" : "none");
  if (narrow.flag()) narrow.differs("NF4's scales are kept in fp32, not quantised again");
  if (Value& type = keys("bnb_config_kwargs.bnb_4bit_quant_type"); type.is_set() && narrow.flag())
    type.to("lora.quantize", {{"nf4", "nf4"}});
}

bool translate_adapter(Translation& keys) {
  Value& adapter = keys("adapter");
  if (adapter.is_set()) {
    translate_lora(keys, adapter);
  } else {
    adapter.to("lora.rank", "0");
    keys("lora_model_dir").only_off("it needs adapter: lora");
  }
  for (Value* value : keys.rest_among("load_in_8bit load_in_4bit")) {
    value->no_effect("it is off");
    if (value->flag()) value->differs("the base is not quantised; with LoRA, lora.quantize=nf4 keeps it in 4 bits");
  }
  for (Value* value :
       keys.rest_among("lora_r lora_alpha lora_dropout lora_target_linear lora_target_modules "
                       "lora_target_parameters lora_modules_to_save loraplus_* peft_use_* peft_init_lora_weights "
                       "peft_trainable_token_indices"))
    value->no_effect("there is no adapter");
  keys.no_effect({"bnb_config_kwargs"}, "lora.quantize decides");
  return adapter.is_set();
}

void translate_embedding_rate(Translation& keys) {
  for (Value* value : keys.rest_among("embedding_lr embedding_lr_scale")) {
    value->no_effect("it is not set");
    if (!value->is_set()) continue;
    const bool is_factor = value->entry().path.ends_with("scale");
    translate_second_rate(*value, value->number() * (is_factor ? keys("learning_rate").number() : 1),
                          {"embed_tokens", "lm_head"});
    if (keys("loraplus_lr_ratio").is_set()) value->refuse("there is one second rate; remove this or loraplus_lr_ratio");
  }
}

// It has one Muon for a single device, which is ours, and another for the rest.
void prepare_axolotl_muon(Translation& keys, int ranks) {
  Value& name = keys("optimizer");
  if (ranks > 1 || name.is("muon_8bit") || !keys("fsdp").is_off() ||
      std::ranges::any_of(keys.all("fsdp_config"), &Value::is_set)) {
    name.refuse(
        "Axolotl's distributed Muon scales the rate otherwise than that of one device; add "
        "optimizer.adjust_lr=spectral_unclamped for the first, or match_rms_adamw for the second",
        "optimizer.adjust_lr");
  }
  if (keys("adam_beta1").is_set() && keys("adam_beta2").is_set()) return;
  for (const char* path : {"adam_beta1", "adam_beta2"}) {
    if (keys(path).is_set()) keys(path).differs("Axolotl's Muon would ignore it without the other beta");
    keys(path).or_else("0.95");
  }
}

void translate_the_rest(Translation& keys) {
  keys("device").to("device");
  keys("dp_replicate_size").to("parallel.replicas");
  if (Value& wide = keys("float32").no_effect("it is off"); wide.flag()) wide.to("train.precision", "fp32");
  for (Value* value : keys.rest_among("do_causal_lm_eval do_bench_eval generate_samples")) {
    value->no_effect("it is off");
    if (value->flag()) value->differs("validation gives the loss; eval.metrics scores generated answers");
  }
  for (Value* value : keys.rest_among("export")) value->differs("nothing is exported; `shardtune export` does that");
  for (Value* value : keys.rest_among("loss_watchdog_threshold")) {
    value->no_effect("it is not set");
    if (value->is_set()) value->differs("a high loss does not end the run");
  }
  for (Value* value : keys.rest_among(kOtherMethods)) value->only_off("it is not offered; remove it");
  for (Value* value : keys.rest_among(kTheirSettings)) value->no_effect("the method that it is for is not used");
  for (Value* value : keys.rest_among(kSpeedAndMemory)) value->no_effect("it tunes speed or memory");
  for (Value* value : keys.rest_among(kReports)) value->no_effect("it concerns Axolotl's checks and reports");
  for (Value* value :
       keys.rest_among("auto_resume_from_checkpoints dynamic_checkpoint save_first_step loss_watchdog_*"))
    value->no_effect("checkpoints and failures are handled in shardtune's own way");
}

}  // namespace

void translate_axolotl(Translation& keys, int ranks) {
  translate_model(keys);
  const bool has_adapter = translate_adapter(keys);
  const AxolotlRows rows = translate_axolotl_loss(keys);
  const bool validates = translate_axolotl_data(keys, rows);
  Value* const generations = rows == AxolotlRows::kPrompts ? &keys("trl.num_generations") : nullptr;
  ranks = data_ranks(
      keys, {"tensor_parallel_size", "context_parallel_size", "context_parallel.size", "sequence_parallel_degree"},
      ranks);
  if (Value& often = keys("evals_per_epoch").no_effect("no rows are validated on"); validates && often.is_set())
    often.to("train.eval_epochs", fmt::format("{:.6g}", 1.0 / static_cast<double>(often.count())))
        .yields_to("train.eval_every");
  if (keys("optimizer").is_among("muon muon_8bit")) prepare_axolotl_muon(keys, ranks);
  Value& ratio = keys("warmup_ratio");
  const bool has_own_warmup = ratio.is_set() || keys("warmup_steps").is_set();
  translate_trainer(keys, {.batch = keys("micro_batch_size").or_else("1"),
                           .epochs = keys("num_epochs").or_else("1"),
                           .optimizer = keys("optimizer").or_else("adamw_torch_fused"),
                           .schedule = keys("lr_scheduler").or_else("cosine"),
                           .warmup_ratio = has_own_warmup ? ratio : ratio.or_else("0.03"),
                           .ranks = ranks,
                           .has_adapter = has_adapter,
                           .validates = validates,
                           .generations = generations});
  if (!has_own_warmup && !keys("lr_scheduler").is("constant")) ratio.differs("the warm-up may pass 100 steps");
  if (Value& whole = keys("batch_size").no_effect("it is not set"); whole.is_set())
    whole.to("train.batch", samples_in_step(keys, whole.count() * ranks, generations));
  translate_embedding_rate(keys);
  translate_the_rest(keys);
}

}  // namespace shardtune::recipe::foreign
