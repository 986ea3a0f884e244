// H2O LLM Studio's settings, but for its data. Each default is H2O's.
#include "recipe/foreign/h2o.h"

#include <algorithm>

#include "recipe/foreign/trackers.h"

namespace shardtune::recipe::foreign {
namespace {

using Problem = H2oProblem;

Problem problem_of(Value& type) {
  if (type.is("text_dpo_modeling")) return Problem::kPreference;
  if (type.is("text_causal_classification_modeling")) return Problem::kClassification;
  if (type.is("text_causal_regression_modeling")) return Problem::kRegression;
  if (!type.is("text_causal_language_modeling")) {
    type.refuse(
        "choose text_causal_language_modeling, text_dpo_modeling, text_causal_classification_modeling or "
        "text_causal_regression_modeling");
  }
  return Problem::kLanguage;
}

// H2O wraps the model in `backbone`, and its page offers short names.
Texts module_names(const Value& value, const char* whole_model, Problem problem) {
  Texts names = value.texts();
  for (std::string& name : names) {
    if (name == "backbone") name = whole_model;
    if (name.starts_with("backbone.")) name.erase(0, std::string_view("backbone.").size());
    if (name == "classification_head" || name == "regression_head") name = "score";
    if (name == "head") name = has_head(problem) ? "score" : "lm_head";
    if (name == "embed") name = "embed_tokens";
  }
  return names;
}

void translate_lora(Translation& keys, Value& lora, Problem problem) {
  Value& rank = keys("training.lora_r", "4").to("lora.rank");
  lora.to("lora.rank", rank.text());
  keys("training.lora_alpha", "16").to("lora.alpha");
  keys("training.lora_dropout", "0.05").to("lora.dropout");
  keys("training.use_dora").to("lora.dora");
  keys("training.use_rslora").to("lora.rslora");
  Value& modules = keys("training.lora_target_modules");
  Texts targets = {""};
  for (const char c : modules.is_set() ? modules.entry().text() : "all-linear") {
    if (c == ',') targets.emplace_back();
    if (std::string_view(", []\"").find(c) == std::string_view::npos) targets.back() += c;
  }
  std::erase(targets, "");
  modules.to("lora.targets", targets);
  Value& whole = keys("training.lora_unfreeze_layers");
  whole.to("lora.modules_to_save", module_names(whole, "backbone", problem));
  keys.no_effect({"training.freeze_layers"}, "LoRA freezes the base anyway");
}

void translate_model(Translation& keys, Problem problem) {
  keys("llm_backbone").to("model");
  keys("environment.huggingface_branch").to("revision");
  Value& pretrained = keys("architecture.pretrained", "true");
  pretrained.to("train.from_scratch", pretrained.flag() ? "false" : "true");
  keys("architecture.pretrained_weights")
      .only_off("export that experiment as a model, name it in llm_backbone, and leave this empty");
  keys("architecture.gradient_checkpointing", "true").to("train.recompute");
  keys.no_effect({"architecture.intermediate_dropout"}, "in H2O too it reaches none of the supported models");
  Value& embedding = keys("architecture.force_embedding_gradients").no_effect("it is off");
  if (embedding.flag()) embedding.refuse("use training.lora_unfreeze_layers=[embed]", "lora.modules_to_save");

  Value& lora = keys("training.lora", "true");
  if (lora.flag()) {
    translate_lora(keys, lora, problem);
  } else {
    lora.to("lora.rank", "0");
    Value& frozen = keys("training.freeze_layers");
    frozen.to("train.freeze", module_names(frozen, "model.", problem));
    keys.no_effect("training",
                   {"lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_unfreeze_layers", "use_dora",
                    "use_rslora"},
                   "training.lora is off");
  }

  Value& type = keys("architecture.backbone_dtype", "int4");
  Value& mixed = keys("environment.mixed_precision", "true");
  const char* const full = mixed.flag() ? "auto" : "fp32";
  type.to("train.precision",
          {{"float32", full}, {"bfloat16", "auto"}, {"float16", "auto"}, {"int8", "auto"}, {"int4", "auto"}});
  if (!type.is("float32") || mixed.flag())
    type.differs("matmuls are bf16 where the hardware has it and otherwise fp32, and updates are kept in fp32");
  if (type.is("int4") && lora.flag()) type.to("lora.quantize", "nf4");
  if (type.is("int8") || (type.is("int4") && !lora.flag())) type.differs("the base is not quantised");
  mixed.honoured("in train.precision");
  keys.no_effect({"environment.mixed_precision_dtype"}, "train.precision decides");
}

void translate_optimizer(Translation& keys, Problem problem) {
  Value& name = keys("training.optimizer", "AdamW");
  name.to("optimizer.name", {{"AdamW", "adamw"}, {"Adam", "adam"}, {"AdamW8bit", "adamw_8bit"}, {"SGD", "sgd"}});
  if (name.is("SGD")) name.to("optimizer.nesterov", "true");
  if (name.is("AdamW8bit")) name.differs("the moments are rounded to 8 bits in shardtune's own way");
  keys("training.learning_rate", "1e-4").to("optimizer.lr");
  Value& decay = keys("training.weight_decay", "0").to("optimizer.weight_decay");
  if (decay.number() > 0 && !keys("training.lora").flag()) decay.differs("biases decay too, if the model has any");
  Value& layers = keys("training.differential_learning_rate_layers", has_head(problem) ? "score" : "");
  Value& rate = keys("training.differential_learning_rate", "1e-5").no_effect("no layer is named for it");
  layers.to("optimizer.second_lr_for", module_names(layers, has_head(problem) ? "model." : "*", problem));
  if (layers.is_set()) rate.to("optimizer.second_lr");
  Value& schedule = keys("training.schedule", "Cosine");
  schedule.to("optimizer.schedule", {{"Cosine", "cosine"}, {"Linear", "linear"}, {"Constant", "constant"}});
  keys("training.warmup_epochs", "0")
      .to("optimizer.warmup_epochs")
      .honoured("rounded down to whole steps")
      .yields_to("optimizer.warmup_steps");
  Value& lowest = keys("training.min_learning_rate_ratio", "0");
  if (schedule.is("Constant")) lowest.no_effect("the rate is constant");
  if (!schedule.is("Constant")) lowest.to("optimizer.min_lr_ratio");
  keys("training.gradient_clip", problem == Problem::kPreference ? "10" : "0").to("train.clip");
}

void translate_steps(Translation& keys, int gpus) {
  Value& each = keys("training.batch_size", "2");
  Value& accumulation = keys("training.grad_accumulation", "1");
  const std::string batch = std::to_string(each.count() * accumulation.count() * gpus);
  each.to("train.batch", batch).honoured("for the GPUs that are listed, however many ranks run");
  accumulation.to("train.batch", batch);
  if (accumulation.count() > 1) accumulation.differs("the first step is whole too, and the rate changes once a step");
  keys("training.epochs", "1").to("train.epochs");
  keys("training.drop_last_batch", "true").to("data.drop_last");
  Value& seed = keys("environment.seed", "-1");
  if (seed.number() < 0) seed.to("seed", "0").differs("the seed is 0, not a random one");
  if (seed.number() >= 0) seed.to("seed").differs("the order of samples, new weights and dropout are not PyTorch's");
}

// H2O takes the mean of each GPU's batch, and then the mean of those.
void translate_cross_entropy(Translation& keys, int gpus) {
  Value& loss = keys("training.loss_function", "TokenAveragedCrossEntropy");
  const bool is_alone = keys("training.batch_size").count() == 1;
  loss.to("objective.average",
          {{"TokenAveragedCrossEntropy", is_alone ? "sample" : "token"}, {"SampleAveragedCrossEntropy", "sample"}});
  loss.to("objective.name", "cross_entropy");
  if (loss.is("TokenAveragedCrossEntropy") && !is_alone && gpus * keys("training.grad_accumulation").count() > 1)
    loss.differs("the mean is over the tokens of the whole step, not of each GPU's batch");
}

void translate_loss(Translation& keys, Problem problem, int gpus) {
  if (problem == Problem::kLanguage) return translate_cross_entropy(keys, gpus);
  if (problem == Problem::kPreference) {
    Value& loss = keys("training.loss_function", "DPOLoss");
    if (loss.is("KTOPairLoss")) {
      loss.refuse(
          "it weighs each answer against the batch's other side, unlike KTO; objective.name=kto reads each "
          "pair as a good and a bad answer",
          "objective.name");
    }
    loss.to("objective.name", {{"DPOLoss", "dpo"},
                               {"DPOHingeLoss", "hinge"},
                               {"DPOIPOLoss", "ipo"},
                               {"CPOLoss", "cpo"},
                               {"SimPOLoss", "simpo"}});
    if (loss.is("CPOLoss")) loss.to("objective.nll_weight", "0");
    if (loss.is("DPOHingeLoss")) loss.differs("an answer's log-probabilities are summed, not averaged");
    keys("training.beta", "0.2").to("objective.beta");
    Value& gamma = keys("training.simpo_gamma", "1").no_effect("only SimPOLoss uses it");
    if (loss.is("SimPOLoss")) gamma.to("objective.gamma");
    return;
  }
  keys("problem_type").differs("the head reads the last hidden state, as in transformers, not the last logits");
  if (problem == Problem::kRegression) {
    keys("training.loss_function", "MSELoss")
        .to("objective.name", "regression")
        .to("objective.error", {{"MSELoss", "squared"}, {"MAELoss", "absolute"}});
    return;
  }
  Value& loss = keys("training.loss_function", "BinaryCrossEntropyLoss");
  loss.to("objective.name", {{"CrossEntropyLoss", "classification"}, {"BinaryCrossEntropyLoss", "classification"}});
  const bool has_several = keys("dataset.answer_column").texts().size() > 1;
  if (loss.is("BinaryCrossEntropyLoss") && !has_several) loss.differs("two classes get an output each");
  if (loss.is("CrossEntropyLoss") && has_several) loss.refuse("several answer columns need BinaryCrossEntropyLoss");
  keys.no_effect({"dataset.num_classes"}, "the classes are those in the data");
}

// Returns the metric that picks the best checkpoint.
std::string translate_metric(Translation& keys, Problem problem) {
  Value& metric = keys("prediction.metric", problem == Problem::kClassification ? "AUC"
                                            : problem == Problem::kRegression   ? "MSE"
                                                                                : "GPT");
  const bool generates = metric.is("BLEU") || metric.is("GPT");
  if (generates) {
    metric.to("eval.metrics", "sentence_bleu");
    if (metric.is("GPT")) metric.differs("BLEU is used, as without an OpenAI key; eval.metrics=[judge] asks a judge");
    keys("prediction.max_length_inference", "256").to("eval.max_tokens");
    Value& sampling = keys("prediction.do_sample");
    if (sampling.flag()) sampling.differs("validation's answers are greedy");
    for (const char* path : {"prediction.num_beams", "prediction.repetition_penalty"}) {
      if (keys(path, "1").number() != 1) keys(path).differs("validation's answers are greedy");
    }
    return "sentence_bleu";
  }
  if (metric.is("AUC")) metric.differs("validation gives the loss and the accuracy");
  if (metric.is("Perplexity")) metric.honoured("over all tokens, not as a mean over samples");
  for (const auto& [name, native] : Words{{"Perplexity", "perplexity"},
                                          {"AUC", "loss"},
                                          {"Accuracy", "accuracy"},
                                          {"LogLoss", "loss"},
                                          {"MSE", "mse"},
                                          {"MAE", "mae"}}) {
    if (!metric.is(name)) continue;
    metric.honoured("validation always gives it");
    return std::string(native);
  }
  metric.refuse("choose Perplexity, BLEU, GPT, AUC, Accuracy, LogLoss, MSE or MAE");
  return "loss";
}

void translate_validation(Translation& keys, Problem problem, bool validates) {
  Value& saving = keys("training.save_checkpoint", "last");
  Value& old_name = keys("training.save_best_checkpoint").no_effect("it is off");
  if (validates) {
    keys("training.evaluation_epochs", "1").to("train.eval_epochs").yields_to("train.eval_every");
    const std::string metric = translate_metric(keys, problem);
    for (Value* value : {&saving, &old_name}) {
      if (value == &saving ? saving.is("best") : old_name.flag())
        value->to("eval.best", metric).differs("the result is the last model, and the best is checkpoints/best");
    }
  }
  if (saving.is("disable")) saving.to("checkpoint.every", "0");
  if (saving.is("each_evaluation_epoch")) saving.differs("checkpoint.every and checkpoint.keep decide");
  saving.honoured("the result is the last model");
  keys.no_effect({"training.evaluate_before_training"}, "validation always runs before step 1");
  keys.no_effect({"training.evaluation_epochs"}, "no rows are validated on");
  keys.no_effect("prediction",
                 {"metric", "metric_gpt_model", "metric_gpt_template", "min_length_inference", "max_length_inference",
                  "max_time", "do_sample", "temperature", "top_k", "top_p", "num_beams", "repetition_penalty",
                  "stop_tokens", "batch_size_inference", "num_history"},
                 "`shardtune generate` and `chat` have their own flags");
}

void translate_layout(Translation& keys) {
  Value& sharded = keys("environment.use_deepspeed");
  Value& method = keys("environment.deepspeed_method", "ZeRO2");
  if (!sharded.flag()) {
    sharded.to("parallel.sharding", "no_shard");
  } else {
    method.to("parallel.sharding", {{"ZeRO2", "optim_grads"}, {"ZeRO3", "optim_grads_params"}});
    sharded.honoured("in parallel.sharding");
    keys("environment.deepspeed_reduce_bucket_size").to("parallel.bucket_size");
    Value& whole = keys("environment.deepspeed_stage3_param_persistence_threshold", "0");
    if (method.is("ZeRO3") && whole.number() >= 1)
      whole.to("parallel.keep_whole", fmt::format("{:.0f}", whole.number()));
  }
  keys.no_effect("environment",
                 {"deepspeed_method", "deepspeed_reduce_bucket_size", "deepspeed_allgather_bucket_size",
                  "deepspeed_stage3_prefetch_bucket_size", "deepspeed_stage3_param_persistence_threshold",
                  "deepspeed_stage3_max_live_parameters", "deepspeed_stage3_max_reuse_distance"},
                 "transfers are planned before step 1");
  keys.no_effect({"environment.compile_model", "environment.find_unused_parameters", "environment.number_of_workers",
                  "environment.use_fsdp", "training.attention_implementation", "training.use_flash_attention_2"},
                 "it tunes PyTorch");
  keys.no_effect({"environment.trust_remote_code"}, "no model's code is ever run");
}

}  // namespace

int translate_h2o(Translation& keys) {
  const Problem problem = problem_of(keys("problem_type", "text_causal_language_modeling"));
  Value& listed = keys("environment.gpus").to("device", "auto");
  const int gpus = std::max(static_cast<int>(listed.texts().size()), 1);
  listed.honoured("with a rank for each; CUDA_VISIBLE_DEVICES says which");
  keys("output_directory").to("output");
  const bool validates = translate_h2o_data(keys, problem);
  translate_model(keys, problem);
  translate_optimizer(keys, problem);
  translate_steps(keys, gpus);
  translate_loss(keys, problem, gpus);
  translate_validation(keys, problem, validates);
  translate_layout(keys);
  translate_h2o_tracker(keys);
  return static_cast<int>(listed.texts().size());
}

}  // namespace shardtune::recipe::foreign
