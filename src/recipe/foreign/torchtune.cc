// torchtune's configs, but for their data.
#include "recipe/foreign/torchtune.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "base/untrusted_json.h"
#include "recipe/foreign/sharding_keys.h"
#include "recipe/foreign/trackers.h"

namespace shardtune::recipe::foreign {
namespace {

constexpr auto kRecipes = std::to_array<TuneRecipe>({
    {"full_finetune_single_device", false, false, false},
    {"full_finetune_distributed", false, false, true},
    {"lora_finetune_single_device", true, false, false},
    {"lora_finetune_distributed", true, false, true},
    {"lora_dpo_single_device", true, true, false},
    {"lora_dpo_distributed", true, true, true},
    {"full_dpo_distributed", false, true, true},
    {"knowledge_distillation_single_device", true, false, false, true},
    {"knowledge_distillation_distributed", true, false, true, true},
});

constexpr auto kComponents = std::to_array<std::string_view>(
    {"model", "tokenizer", "dataset", "dataset_val", "optimizer", "lr_scheduler", "loss", "checkpointer",
     "ref_checkpointer", "metric_logger", "profiler", "teacher_model", "teacher_checkpointer", "kd_loss"});

// Those of the recipes that are not offered: quantisation-aware training and PPO.
constexpr auto kOtherRecipesKeys =
    std::to_array<const char*>({"quantizer", "reward_and_value_model", "early_exit_loss", "layer_dropout", "datasets"});

fs::path folder_of(const std::string& text) {
  return (fs::absolute(text.empty() ? "." : text) / "").lexically_normal();
}

// Meta's own files lie in original/ of the Hugging Face folder.
std::string model_folder(const Value& folder) {
  const fs::path path = (fs::path(folder.text()) / "").parent_path();
  return path.filename() == "original" && path.has_parent_path() ? path.parent_path().string() : folder.text();
}

void translate_files(Translation& keys) {
  Value& folder = keys("checkpointer.checkpoint_dir");
  const std::string model = model_folder(folder);
  if (folder.is_set()) folder.to("model", model);
  folder.no_effect("it is not set");
  Value& format = keys("checkpointer._component_", "FullModelHFCheckpointer");
  format.honoured("the model is a Hugging Face folder");
  if (component_name(format) != "FullModelHFCheckpointer")
    format.differs("the model is read from, and saved as, a Hugging Face folder");
  keys.no_effect("checkpointer", {"checkpoint_files", "model_type"}, "the model folder's config.json and index say it");
  keys.no_effect("checkpointer", {"recipe_checkpoint", "safe_serialization"}, "checkpoints are shardtune's own");
  keys("checkpointer.keep_last_n_checkpoints").to("checkpoint.keep");
  Value& adapter = keys("checkpointer.adapter_checkpoint");
  adapter.no_effect("it is not set");
  if (adapter.is_set()) adapter.refuse("give the folder with its adapter_config.json as lora.init", "lora.init");

  Value& logs = keys("output_dir");
  Value& output = keys("checkpointer.output_dir");
  logs.to("output");
  output.to("output");

  for (const char* name : {"path", "merges_file", "vocab_path", "merges_path", "special_tokens_path"}) {
    Value& file = keys(std::string("tokenizer.") + name);
    file.no_effect("the tokenizer is the model folder's");
    if (file.is_set() && !folder_of(file.text()).string().starts_with(folder_of(model).string()))
      file.differs("the tokenizer is the model folder's, so copy its tokenizer.json there if it is another");
  }

  Value& reference = keys("ref_checkpointer.checkpoint_dir");
  if (reference.is_set() && folder_of(model_folder(reference)) != folder_of(model))
    reference.refuse("the reference is the model that the run starts from; name the same folder", "model");
  keys.no_effect({"ref_checkpointer"}, "the reference is the model that the run starts from");
}

// Phi has one matrix for q, k and v, and one for gate and up.
bool has_fused_layers(Translation& keys) {
  const fs::path config = fs::path(model_folder(keys("checkpointer.checkpoint_dir"))) / "config.json";
  if (std::error_code unreadable; fs::is_regular_file(config, unreadable))
    return read_settings(config).value("model_type", Json()) == "phi3";
  return keys("model._component_").text().find(".phi") != std::string::npos;
}

void translate_targets(Translation& keys) {
  Value& attention = keys("model.lora_attn_modules");
  Value& mlp = keys("model.apply_lora_to_mlp");
  const bool fused = has_fused_layers(keys);
  Texts targets;
  for (const std::string& name : attention.texts()) {
    if (name != "q_proj" && name != "k_proj" && name != "v_proj" && name != "output_proj")
      attention.refuse("choose from q_proj, k_proj, v_proj and output_proj", "lora.targets");
    const std::string target = name == "output_proj" ? "o_proj" : fused ? "qkv_proj" : name;
    if (std::ranges::count(targets, target) == 0) targets.push_back(target);
  }
  if (mlp.flag() && fused) targets.insert(targets.end(), {"gate_up_proj", "down_proj"});
  if (mlp.flag() && !fused) targets.insert(targets.end(), {"gate_proj", "up_proj", "down_proj"});
  if (targets.empty()) attention.refuse("nothing would be trained; name some, as in [q_proj,v_proj]", "lora.targets");
  attention.to("lora.targets", targets);
  mlp.to("lora.targets", targets);
  if (fused) attention.differs("q, k and v share one adapter, as do gate and up, since they share a matrix");
  Value& head = keys("model.apply_lora_to_output").no_effect("it is off");
  if (head.flag()) head.differs("the head gets no adapter; lora.modules_to_save=[lm_head] trains it in full");
}

void translate_lora(Translation& keys, bool quantises) {
  keys("model.lora_rank", "8").to("lora.rank");
  keys("model.lora_alpha", "16").to("lora.alpha");
  keys("model.lora_dropout").to("lora.dropout");
  translate_targets(keys);
  Value& dora = keys("model.use_dora").to("lora.dora");
  if (dora.flag() && keys("model.lora_dropout").is_set() && keys("model.lora_dropout").number() > 0)
    dora.differs("with dropout, DoRA follows PEFT's formula");
  Value& base = keys("model.quantize_base", quantises ? "true" : "false");
  base.to("lora.quantize", base.flag() ? "nf4" : "none");
  if (base.flag()) base.differs("NF4's scales are rounded otherwise than by torchao");
  Value& only = keys("save_adapter_weights_only", "false").honoured("the result is adapter/");
  if (!only.flag()) only.differs("the result is adapter/; `shardtune export RUN FOLDER` writes the merged model");
}

bool builds_adapters(const Value& builder) {
  const std::string name = component_name(builder);
  return name.starts_with("lora_") || name.starts_with("qlora_");
}

Value& translate_builder(Translation& keys, const std::string& section) {
  Value& builder = keys(section + "._component_");
  builder.honoured(builds_adapters(builder) ? "LoRA on the model that the folder's config.json describes"
                                            : "the folder's config.json describes the model");
  if (!builder.text().starts_with("torchtune.models."))
    builder.refuse("shardtune runs no Python; name one of torchtune.models, as config.json gives the sizes anyway");
  for (const char* part : {"vision", "llama4", "reward", "classifier"}) {
    if (builder.text().find(part) != std::string::npos) builder.refuse("only text models that predict tokens are read");
  }
  keys.no_effect(section,
                 {"vocab_size", "num_layers", "num_heads", "num_kv_heads", "head_dim", "embed_dim", "intermediate_dim",
                  "max_seq_len", "norm_eps", "rope_base", "scale_factor", "tie_word_embeddings"},
                 "the folder's config.json describes the model");
  return builder;
}

// Returns whether it has adapters.
bool translate_model(Translation& keys, const TuneRecipe* recipe) {
  Value& builder = translate_builder(keys, "model");
  const bool lora = builds_adapters(builder);
  if (recipe != nullptr && recipe->lora != lora) {
    builder.refuse(fmt::format("{} needs a model {} adapters; use a {}_ recipe, or another config", recipe->name,
                               lora ? "without" : "with", lora ? "lora" : "full"));
  }
  if (lora) translate_lora(keys, component_name(builder).starts_with("qlora_"));
  keys.no_effect({"save_adapter_weights_only"}, "there is no adapter");
  return lora;
}

void translate_teacher(Translation& keys) {
  Value& folder = keys("teacher_checkpointer.checkpoint_dir");
  if (folder.is_set()) folder.to("objective.teacher", model_folder(folder));
  if (!folder.is_set()) folder.refuse("name the teacher's folder", "objective.teacher");
  Value& adapter = keys("teacher_checkpointer.adapter_checkpoint").no_effect("it is not set");
  if (adapter.is_set()) {
    adapter.refuse("give the folder with its adapter_config.json as objective.teacher_adapter",
                   "objective.teacher_adapter");
  }
  keys.no_effect("teacher_checkpointer", {"_component_", "checkpoint_files", "model_type"},
                 "the teacher is a Hugging Face folder, whose config.json and index say it");
  keys.no_effect("teacher_checkpointer", {"recipe_checkpoint", "output_dir", "safe_serialization"},
                 "the teacher is never saved");
  Value& builder = translate_builder(keys, "teacher_model");
  if (builds_adapters(builder))
    builder.refuse("a teacher has no new adapters; name the builder without lora_, and see objective.teacher_adapter");

  keys("kd_ratio", "0.5").to("objective.teacher_weight");
  Value& loss = keys("kd_loss._component_", "ForwardKLLoss");
  const std::string name = component_name(loss);
  if (name == "ForwardKLLoss" || name == "ForwardKLWithChunkedOutputLoss") {
    loss.to("objective.beta", "0").differs("the logged loss leaves out the teacher's entropy, which has no gradient");
  } else if (name == "ReverseKLLoss" || name == "ReverseKLWithChunkedOutputLoss") {
    loss.to("objective.beta", "1");
  } else {
    loss.refuse("choose ForwardKLLoss or ReverseKLLoss, or a Jensen-Shannon divergence with objective.beta=0.5",
                "objective.beta");
    keys.no_effect("kd_loss", {"sym_kd_ratio"}, "objective.beta takes its place");
  }
  keys.no_effect("kd_loss", {"num_output_chunks"}, "the heads always run in tiles");
  if (Value& ignored = keys("kd_loss.ignore_index"); ignored.is("-100")) ignored.honoured("it always is");
}

// Returns whether the config has a teacher.
bool translate_distillation(Translation& keys, const TuneRecipe* recipe) {
  std::vector<Value*> given;
  for (const char* path : {"teacher_model", "teacher_checkpointer", "kd_loss", "kd_ratio"})
    std::ranges::copy(keys.all(path), std::back_inserter(given));
  if (recipe != nullptr && !recipe->distills) {
    for (Value* value : given)
      value->refuse(fmt::format("{} has no teacher; use a knowledge_distillation_ recipe", recipe->name));
    return false;
  }
  if (recipe == nullptr && given.empty()) return false;
  translate_teacher(keys);
  return true;
}

void translate_loss(Translation& keys, const TuneRecipe* recipe, bool distills) {
  Value& loss = keys("loss._component_", "CrossEntropyLoss");
  const std::string name = component_name(loss);
  const bool preference = name == "DPOLoss" || name == "RSOLoss";
  if (name == "DPOLoss") {
    loss.to("objective.name", "dpo");
    keys("loss.beta").to("objective.beta");
    keys("loss.label_smoothing").to("objective.label_smoothing");
  } else if (name == "RSOLoss") {
    loss.to("objective.name", "hinge");
    keys("loss.gamma").to("objective.beta");
  } else if (name == "LinearCrossEntropyLoss" || name == "CEWithChunkedOutputLoss" || name == "CrossEntropyLoss") {
    loss.to("objective.name", distills ? "distill" : "cross_entropy");
    keys.no_effect("loss", {"num_output_chunks", "mask_ignored_tokens", "tp_enabled"}, "the head always runs in tiles");
    if (Value& ignored = keys("loss.ignore_index"); ignored.is("-100")) ignored.honoured("it always is");
  } else {
    loss.refuse("choose LinearCrossEntropyLoss, DPOLoss or RSOLoss, or set objective.name", "objective.name");
  }
  if (distills && preference) loss.refuse("distillation needs a cross-entropy; choose LinearCrossEntropyLoss");
  if (recipe != nullptr && recipe->preference != preference) {
    loss.refuse(fmt::format("{} needs {}; use another recipe, or another config", recipe->name,
                            preference ? "a cross-entropy" : "DPOLoss or RSOLoss"));
  }
}

void translate_optimizer(Translation& keys) {
  Value& optimizer = keys("optimizer._component_", "AdamW");
  std::string name = component_name(optimizer);
  if (name.starts_with("Paged")) name.erase(0, std::string_view("Paged").size());
  const bool decays = name.starts_with("AdamW");
  if (name == "AdamW" || name == "AdamW32bit") {
    optimizer.to("optimizer.name", "adamw");
  } else if (name == "AdamW8bit") {
    optimizer.to("optimizer.name", "adamw_8bit").differs("the moments are rounded to 8 bits in shardtune's own way");
  } else if (optimizer.is("torch.optim.Adam") || optimizer.is("torch.optim.SGD")) {
    optimizer.to("optimizer.name", name == "SGD" ? "sgd" : "adam");
  } else {
    optimizer.refuse("choose torch.optim.AdamW, Adam or SGD, or an AdamW8bit", "optimizer.name");
  }
  keys("optimizer.lr", "1e-3").to("optimizer.lr");
  keys("optimizer.weight_decay", decays ? "0.01" : "0").to("optimizer.weight_decay");
  if (name == "SGD") {
    keys("optimizer.momentum", "0").to("optimizer.momentum");
    keys("optimizer.nesterov").to("optimizer.nesterov");
  } else {
    keys("optimizer.betas").to("optimizer.betas");
    keys("optimizer.eps").to("optimizer.eps");
  }
  for (const char* path : {"optimizer.amsgrad", "optimizer.maximize"})
    keys(path).only_off("it is not offered; remove it");
  keys.no_effect("optimizer", {"fused", "foreach", "capturable"}, "the update is always fused");
  keys("optimizer_in_bwd").no_effect("the update follows the backward pass, and gives the same weights");
  Value& clip = keys("clip_grad_norm");
  clip.to("train.clip", !clip.is_set() || clip.is("inf") || clip.is(".inf") ? "0" : clip.text());

  Value& schedule = keys("lr_scheduler._component_");
  schedule.to("optimizer.schedule", schedule.is_set() ? "cosine" : "constant");
  keys("lr_scheduler").no_effect("it is not set");
  if (schedule.is_set() && component_name(schedule) != "get_cosine_schedule_with_warmup")
    schedule.refuse("choose get_cosine_schedule_with_warmup, or set optimizer.schedule", "optimizer.schedule");
  if (Value& warmup = keys("lr_scheduler.num_warmup_steps"); schedule.is_set()) warmup.to("optimizer.warmup_steps");
  Value& cycles = keys("lr_scheduler.num_cycles", "0.5").honoured("the rate falls once, to 0");
  if (cycles.number() != 0.5) cycles.refuse("the cosine schedule is half a cycle; remove it");
}

void translate_steps(Translation& keys, int ranks) {
  Value& each = keys("batch_size");
  Value& accumulation = keys("gradient_accumulation_steps", "1");
  const std::string batch = std::to_string(each.count() * accumulation.count() * ranks);
  each.to("train.batch", batch).honoured(fmt::format("for {} rank{}", ranks, ranks == 1 ? "" : "s"));
  accumulation.to("train.batch", batch);
  keys("epochs", "1").to("train.epochs");
  keys("max_steps_per_epoch").to("data.epoch_steps");
  Value& shuffle = keys("shuffle", "true").to("data.shuffle");
  if (shuffle.flag()) shuffle.differs("the random order is not PyTorch's");
  Value& seed = keys("seed").to("seed");
  if (!seed.is_set()) seed.differs("the seed is 0, not a random one");
  keys("save_every_n_steps").to("checkpoint.every");
  Value& resume = keys("resume_from_checkpoint");
  if (resume.flag()) resume.differs("a run continues from shardtune's checkpoints, not from torchtune's");
  resume.no_effect("the same command continues an unfinished run, to the same result");
}

void translate_device(Translation& keys, bool lora) {
  keys("device").to("device", {{"cuda", "auto"}, {"auto", "auto"}, {"null", "auto"}, {"cpu", "cpu"}});
  Value& type = keys("dtype", "fp32").to("train.precision", {{"bf16", "auto"}, {"fp32", "fp32"}});
  if (!lora && (type.is("bf16") || type.is("fp32"))) type.to("train.save_dtype");
  if (type.is("bf16")) type.differs("matmuls are bf16 only where the hardware has it, and updates are kept in fp32");
  keys("enable_activation_checkpointing").to("train.recompute");
  if (Value& mode = keys("ac_mode"); mode.is_set()) mode.to("train.recompute", "true");
  keys.no_effect({"ac_mode", "ac_option"}, "every layer is recomputed, unless train.recomputed_layers is given");
  keys.no_effect({"enable_activation_offloading", "activation_offloading_use_streams"},
                 "parallel.offload_activations decides");
  keys.no_effect({"compile", "cudnn_deterministic_mode", "low_cpu_ram"}, "it tunes PyTorch");
  Value& fp8 = keys("enable_fp8_training").no_effect("it is off");
  if (fp8.flag()) fp8.differs("no matmul is computed in fp8");
  keys.no_effect({"fp8_recipe_name"}, "no matmul is computed in fp8");
  keys("resize_token_embeddings").only_off("list the new tokens in data.added_tokens instead");
}

void translate_layout(Translation& keys, int ranks) {
  Value& offload = keys("fsdp_cpu_offload");
  if (offload.is_set()) offload.to("parallel.offload", offload.flag() ? "cpu" : "none");
  keys("fsdp_reshard_after_forward").to("parallel.reshard_after_forward");
  keys("data_parallel_replicate_dim").to("parallel.replicas");
  Value& shards = keys("data_parallel_shard_dim", "-1");
  if (ranks > 1) shards.to("parallel.sharding", "optim_grads_params");
  keys.no_effect({"fsdp_cpu_offload", "data_parallel_shard_dim"}, "there is nothing to choose");
  keys.no_effect({"custom_sharded_layers"}, "the embedding and the head are always sharded in blocks");
  keys.no_effect({"fsdp", "memory_efficient_fsdp_wrap"}, "torchtune does not read it either");
  keys.no_effect({"tensor_parallel_plan"}, "every rank takes its own samples");
}

void translate_logging(Translation& keys) {
  translate_torchtune_tracker(keys, std::string(component_name(keys("metric_logger._component_"))));
  keys.no_effect({"profiler", "profile_memory"}, "`shardtune train --profile` profiles");
  keys.no_effect({"enable_async_checkpointing"}, "checkpoints are always written beside the next step");
  Value& collate = keys("collate_fn");
  if (collate.is_set() && !collate.text().starts_with("torchtune.data.padded_collate"))
    collate.refuse("shardtune runs no Python; remove it");
  collate.no_effect("samples are never padded");
}

void delete_key(Settings& settings, const std::string& path, const std::string& place) {
  if (path.ends_with("_component_") || settings.find(path + "._component_") != nullptr)
    throw InputError("{}: a component cannot be deleted; replace it, or set it to null", place);
  if (settings.find(path) == nullptr && settings.under(path).empty())
    throw InputError("{}: the config has no {}; leave the override out", place, path);
  settings.erase(path);
}

}  // namespace

std::span<const TuneRecipe> tune_recipes() { return kRecipes; }

const TuneRecipe& find_tune_recipe(const std::string& name) {
  std::string_view last = name;
  if (last.ends_with(".py")) last.remove_suffix(3);
  last.remove_prefix(last.find_last_of("/.") + 1);
  if (const auto* found = std::ranges::find(kRecipes, last, &TuneRecipe::name); found != kRecipes.end()) return *found;
  Texts names;
  for (const TuneRecipe& recipe : kRecipes) names.emplace_back(recipe.name);
  throw InputError("the recipe {} is not offered, and shardtune runs no Python; choose from {}", name,
                   fmt::join(names, ", "));
}

bool is_tune_argument(std::string_view path) {
  return std::ranges::count(kComponents, path.substr(0, path.find('.'))) > 0;
}

std::string component_name(const Value& component) {
  const std::string name = component.text();
  return name.substr(name.rfind('.') + 1);
}

void apply_tune_override(Settings& settings, const std::string& text) {
  const std::string place = fmt::format("override '{}'", text);
  if (text.starts_with('~') && text.size() > 1) return delete_key(settings, text.substr(1), place);
  const auto [path, value] = split_override(text);
  if (path == "config") throw InputError("{}: write --config FILE", place);
  const bool is_name = value.find('.') != std::string::npos && value.find_first_of("[{") == std::string::npos;
  const bool names_component = is_name && std::ranges::count(kComponents, path) > 0;
  settings.add_override(names_component ? path + "._component_" : path, value, place);
}

void translate_torchtune(Translation& keys, const TuneRecipe* recipe, int ranks) {
  translate_files(keys);
  const bool lora = translate_model(keys, recipe);
  translate_loss(keys, recipe, translate_distillation(keys, recipe));
  translate_optimizer(keys);
  translate_steps(keys, data_ranks(keys, {"tensor_parallel_dim", "context_parallel_dim"}, ranks));
  translate_device(keys, lora);
  translate_layout(keys, ranks);
  translate_logging(keys);
  translate_torchtune_data(keys);
  for (const char* path : kOtherRecipesKeys) {
    for (Value* value : keys.rest(path))
      value->refuse("it belongs to a recipe that is not offered; see `shardtune ls`");
  }
}

}  // namespace shardtune::recipe::foreign
