#include "recipe/foreign/grpo_keys.h"

#include <algorithm>

namespace shardtune::recipe::foreign {
namespace {

// Each is refused unless it is off.
constexpr std::string_view kGrpoVariants =
    "min_p delta sync_ref_model entropy_coef use_adaptive_entropy off_policy_mask_threshold replay_buffer_size "
    "rollout_func generation_kwargs vllm_guided_decoding_regex vllm_structured_outputs_regex";

constexpr std::string_view kGrpoVariantSettings =
    "ref_model_* entropy_* sapo_* vespo_* replay_* reroll_max_groups max_tool_calling_iterations";

constexpr std::string_view kGrpoSpeed =
    "use_liger_loss use_data_producer prefetch_depth streaming_* reward_num_workers skip_zero_advantage_batches "
    "cache_implementation use_transformers_* transformers_continuous_batching_config ds3_gather_for_generation";

void translate_reward_functions(Value& functions) {
  Texts entries;
  for (std::string name : functions.texts()) {
    // These are the names that TRL's command line knows.
    if (name == "accuracy_reward" || name == "reasoning_accuracy_reward" || name == "think_format_reward")
      name.insert(0, "trl.rewards.");
    const size_t dot = name.rfind('.');
    if (dot == std::string::npos || name.find_first_of("/-") != std::string::npos) {
      functions.refuse(fmt::format("{} is no Python function as in rewards.my_reward, and reward models are not run; "
                                   "name the rewards in objective.reward",
                                   name),
                       "objective.reward");
      return;
    }
    entries.push_back(name.replace(dot, 1, ":"));
  }
  functions.to("objective.reward", entries);
}

// A key that changes nothing at its usual value, and has no native twin.
void refuse_unless_at(Value& value, double usual) {
  value.no_effect("it is off");
  if (value.is_set() && value.number() != usual) value.refuse("it is not offered; remove it");
}

void translate_sampling(Translation& keys, const std::string& prefix) {
  keys(prefix + "max_completion_length").to("objective.max_tokens");
  keys(prefix + "temperature").to("objective.temperature");
  keys(prefix + "top_p").to("objective.top_p");
  // vLLM takes -1 for all tokens.
  if (Value& top = keys(prefix + "top_k"); top.is("-1")) {
    top.to("objective.top_k", "0");
  } else {
    top.to("objective.top_k");
  }
  refuse_unless_at(keys(prefix + "repetition_penalty"), 1);
  keys(prefix + "chat_template_kwargs.enable_thinking").to("data.thinking");
  for (Value* value : keys.rest(prefix + "chat_template_kwargs")) {
    value->no_effect("it is not set");
    if (value->is_set())
      value->refuse("give the rows a column chat_template_kwargs, or set it in the template", "data.template");
  }
  if (Value& early = keys(prefix + "async_prefetch").no_effect("it is off"); early.flag())
    early.differs("completions always come from the step's own weights");
  refuse_unless_at(keys(prefix + "reroll_start_fraction"), 1);
}

void translate_grpo_loss(Translation& keys, const std::string& prefix) {
  keys(prefix + "num_iterations").to("objective.updates");
  keys(prefix + "epsilon").to("objective.epsilon");
  keys(prefix + "epsilon_high").to("objective.epsilon_high");
  keys(prefix + "mask_truncated_completions").to("objective.mask_truncated");
  keys(prefix + "importance_sampling_level")
      .or_else("token")
      .to("objective.ratio", {{"token", "token"}, {"sequence", "sequence"}});
  Value& loss = keys(prefix + "loss_type").or_else("dapo");
  if (loss.is("bnpo")) {
    loss.refuse("its result depends on how a step is divided among devices; dapo averages over the whole step",
                "objective.loss_type");
  } else {
    loss.to("objective.loss_type", {{"dapo", "dapo"}, {"grpo", "grpo"}, {"dr_grpo", "dr_grpo"}});
  }
  Value& scaling = keys(prefix + "scale_rewards").or_else("group");
  scaling.to("objective.scale_rewards",
             scaling.is_among("group batch none") ? scaling.text() : (scaling.flag() ? "group" : "none"));
  Value& sum = keys(prefix + "multi_objective_aggregation").honoured("the rewards are summed, and then scaled");
  if (sum.is_set() && !sum.is("sum_then_normalize")) sum.refuse("rewards are not scaled one by one; remove it");
  Value& weighs = keys(prefix + "use_bias_correction_kl").honoured("the KL term is weighed by the ratio");
  if (weighs.is_set() && !weighs.flag()) weighs.differs("a KL term is always weighed by the ratio");
  refuse_unless_at(keys(prefix + "top_entropy_quantile"), 1);
}

}  // namespace

Value& translate_grpo(Translation& keys, const std::string& prefix) {
  translate_reward_functions(keys(prefix + "reward_funcs"));
  keys(prefix + "reward_weights").to("objective.reward_weights").yields_to("objective.reward");
  translate_sampling(keys, prefix);
  translate_grpo_loss(keys, prefix);
  const std::string section = prefix.substr(0, prefix.find('.'));
  for (Value* value : keys.rest_among(kGrpoVariants, section)) value->only_off("it is not offered; remove it");
  for (Value* value : keys.rest_among(kGrpoVariantSettings, section))
    value->no_effect("the method that it is for is not used");
  for (Value* value : keys.rest_among("use_vllm vllm_*", section))
    value->no_effect("completions are sampled from the weights that train, with no second engine");
  for (Value* value : keys.rest_among(kGrpoSpeed, section)) value->no_effect("it tunes speed or memory");
  for (Value* value :
       keys.rest_among("log_completions* log_multimodal log_unique_prompts num_completions_to_print", section))
    value->no_effect("some completions are always saved");
  return keys(prefix + "num_generations").or_else("8").to("objective.generations");
}

void note_plain_texts(Value& rows) {
  rows.differs(
      "a prompt that is a text, and no list of messages, gets the chat template too, unless data.template=none");
}

}  // namespace shardtune::recipe::foreign
