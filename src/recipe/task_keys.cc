#include "recipe/key_tables.h"

namespace shardtune::recipe {
namespace {

using objective::Loss;
using objective::ObjectiveOptions;

using Answers = ObjectiveOptions::Answers;

data::Task task_of(const ObjectiveOptions& objective) {
  if (objective.samples()) return data::Task::kPrompts;
  if (objective.is_preference()) return data::Task::kPreference;
  if (objective.name == Loss::kKto) return data::Task::kUnpaired;
  if (objective.has_head()) return objective.name == Loss::kRegression ? data::Task::kNumber : data::Task::kClass;
  return objective.name == Loss::kAuto ? data::Task::kAuto : data::Task::kNextToken;
}

// The objective also says how the data is read.
KeyBuilder with_task(Key key) {
  key.set = [set = key.set](Recipe& recipe, const Setting& setting) {
    set(recipe, setting);
    const ObjectiveOptions& objective = recipe.objective;
    recipe.data.task = task_of(objective);
    recipe.eval.has_rewards = objective.name == Loss::kGrpo;
    recipe.data.may_lack_answers = objective.name == Loss::kDistill && objective.answers == Answers::kAuto;
  };
  return KeyBuilder(std::move(key));
}

// A run's recipe names the metric that eval.patience implies.
KeyBuilder with_implied_metric(Key key) {
  key.get = [](const Recipe& recipe) { return Member<std::string>::load(recipe.eval.best_metric()); };
  return KeyBuilder(std::move(key));
}

}  // namespace

std::vector<Key> task_keys() {
  return {
      with_task(choice("objective.name", in(&ObjectiveOptions::name),
                       {{"auto", Loss::kAuto},
                        {"cross_entropy", Loss::kCrossEntropy},
                        {"dpo", Loss::kDpo},
                        {"ipo", Loss::kIpo},
                        {"hinge", Loss::kHinge},
                        {"cpo", Loss::kCpo},
                        {"simpo", Loss::kSimPo},
                        {"orpo", Loss::kOrpo},
                        {"kto", Loss::kKto},
                        {"grpo", Loss::kGrpo},
                        {"distill", Loss::kDistill},
                        {"classification", Loss::kClassification},
                        {"regression", Loss::kRegression}},
                       "The loss. auto is dpo for preferences, and otherwise cross_entropy."))
          .known_as({"loss_function"}),
      choice("objective.average", in(&ObjectiveOptions::average),
             {{"token", ObjectiveOptions::Average::kToken}, {"sample", ObjectiveOptions::Average::kSample}},
             "Whether each trained token or each sample weighs the same in cross_entropy and distill."),
      key("objective.beta", in(&ObjectiveOptions::beta),
          "A preference's or kto's reward is beta times a log-probability: auto is 2 for simpo, and otherwise 0.1. For "
          "grpo it weighs the KL term: auto is 0. For distill, 0 is the forward KL and 1 the reverse: auto is 0 on the "
          "data's answers and 1 on the student's.")
          .unset_by("auto"),
      key("objective.gamma", in(&ObjectiveOptions::gamma), "The margin that simpo wants between the rewards.")
          .known_as({"simpo_gamma"}),
      key("objective.nll_weight", in(&ObjectiveOptions::nll_weight),
          "The weight of the chosen answers' cross-entropy, added to a preference's loss. auto is 1 for cpo and "
          "orpo, and otherwise 0.")
          .unset_by("auto")
          .known_as({"cpo_alpha", "rpo_alpha"}),
      key("objective.router_weight", in(&ObjectiveOptions::router_weight),
          "The weight of the experts' balancing loss, which costs one more forward pass. 0 is off.")
          .known_as({"router_aux_loss_coef"}),
      key("objective.label_smoothing", in(&ObjectiveOptions::label_smoothing),
          "Label smoothing for dpo, cpo, simpo and classification.")
          .below(0.5),
      choice("objective.reference", in(&ObjectiveOptions::reference),
             {{"auto", ObjectiveOptions::Reference::kAuto},
              {"start", ObjectiveOptions::Reference::kStart},
              {"base", ObjectiveOptions::Reference::kBase}},
             "The reference model of dpo, ipo, hinge, kto and grpo. auto is the model before step 1, with lora.init; "
             "start never gets it by turning the adapters off. base leaves out lora.init."),
      choice("objective.error", in(&ObjectiveOptions::error),
             {{"squared", ObjectiveOptions::Error::kSquared}, {"absolute", ObjectiveOptions::Error::kAbsolute}},
             "What regression minimises."),
      key("objective.label_scale", in(&ObjectiveOptions::label_scale),
          "What regression divides its labels by while it trains. auto depends on their size. Scores and the result "
          "are in the labels' own units.")
          .unset_by("auto")
          .above(0)
          .at_most(1e20),
      key("objective.desirable_weight", in(&ObjectiveOptions::desirable_weight),
          "The weight of a good answer's loss in kto."),
      key("objective.undesirable_weight", in(&ObjectiveOptions::undesirable_weight),
          "The weight of a bad answer's loss in kto."),

      key("objective.generations", in(&ObjectiveOptions::generations),
          "Completions that are sampled for each prompt. auto is 8 for grpo, and 1 for distill.")
          .unset_by("auto")
          .at_least(1)
          .at_most(1 << 12)
          .known_as({"num_generations"}),
      key("objective.max_tokens", in(&ObjectiveOptions::max_tokens), "The most tokens in a sampled completion.")
          .at_least(1)
          .at_most(1 << 20)
          .known_as({"max_completion_length"}),
      key("objective.temperature", in(&ObjectiveOptions::temperature),
          "What the logits are divided by, in sampling and in the losses of grpo and distill.")
          .at_least(0.01)
          .at_most(100),
      key("objective.top_k", in(&ObjectiveOptions::top_k), "Samples from only this many likeliest tokens. 0 is off."),
      key("objective.top_p", in(&ObjectiveOptions::top_p),
          "Samples from only the likeliest tokens that hold this much probability.")
          .above(0)
          .at_most(1),
      key("objective.sampling_batch", in(&ObjectiveOptions::sampling_batch),
          "Completions that a rank samples at once. More take more memory and less time.")
          .unset_by("auto")
          .at_least(1)
          .may_change(),
      key("objective.updates", in(&ObjectiveOptions::updates), "The steps that grpo takes on one round of sampling.")
          .at_least(1)
          .at_most(1 << 10)
          .known_as({"num_iterations"}),
      choice("objective.loss_type", in(&ObjectiveOptions::loss_type),
             {{"dapo", ObjectiveOptions::LossType::kDapo},
              {"grpo", ObjectiveOptions::LossType::kGrpo},
              {"dr_grpo", ObjectiveOptions::LossType::kDrGrpo}},
             "What grpo divides its tokens' losses by: the step's tokens (dapo), each completion's (grpo), or "
             "objective.max_tokens (dr_grpo)."),
      choice("objective.ratio", in(&ObjectiveOptions::ratio),
             {{"token", ObjectiveOptions::Ratio::kToken}, {"sequence", ObjectiveOptions::Ratio::kSequence}},
             "Whether grpo clips each token's ratio or, as GSPO does, each completion's.")
          .known_as({"importance_sampling_level"}),
      choice("objective.scale_rewards", in(&ObjectiveOptions::scale_rewards),
             {{"group", ObjectiveOptions::Scaling::kGroup},
              {"batch", ObjectiveOptions::Scaling::kBatch},
              {"none", ObjectiveOptions::Scaling::kNone}},
             "Whose rewards' standard deviation grpo divides an advantage by."),
      key("objective.epsilon", in(&ObjectiveOptions::epsilon), "grpo clips a ratio this far below 1.").at_most(1),
      key("objective.epsilon_high", in(&ObjectiveOptions::epsilon_high),
          "grpo clips a ratio this far above 1. auto is objective.epsilon.")
          .unset_by("auto"),
      key("objective.mask_truncated", in(&ObjectiveOptions::mask_truncated),
          "Whether grpo leaves completions that objective.max_tokens cut off out of its loss.")
          .known_as({"mask_truncated_completions"}),

      key("objective.teacher", in(&ObjectiveOptions::teacher), "The model that distill learns from, named as in model.")
          .unset_by("none")
          .known_as({"teacher_model_name_or_path"}),
      key("objective.teacher_revision", in(&ObjectiveOptions::teacher_revision),
          "The branch, tag or commit of a teacher on the Hub."),
      key("objective.teacher_adapter", in(&ObjectiveOptions::teacher_adapter),
          "An adapter, or its run, to put on the teacher. Naming one as the teacher sets this.")
          .unset_by("none"),
      key("objective.teacher_weight", in(&ObjectiveOptions::teacher_weight),
          "The teacher's share of distill's loss; the rest is cross-entropy. auto is 0.5 on the data's answers, and 1 "
          "on the student's.")
          .unset_by("auto")
          .above(0)
          .at_most(1)
          .known_as({"kd_ratio"}),
      with_task(choice("objective.answers", in(&ObjectiveOptions::answers),
                       {{"auto", Answers::kAuto}, {"data", Answers::kData}, {"student", Answers::kStudent}},
                       "Whose answers distill trains on. auto is the data's, if it has any.")),

      key("eval.metrics", in(&EvalOptions::metrics),
          "Metrics of generated answers, from exact_match, bleu and judge. The others are always computed.")
          .unset_by("none")
          .may_change(),
      with_implied_metric(
          key("eval.best", in(&EvalOptions::best), "The metric by which to choose the step that becomes the result."))
          .unset_by("none")
          .may_change()
          .known_as({"metric_for_best_model"}),
      key("eval.patience", in(&EvalOptions::patience),
          "Early stopping: the run ends after this many validations without a better eval.best, or else loss; "
          "for grpo, reward.")
          .unset_by("none")
          .at_least(1)
          .may_change()
          .known_as({"early_stopping_patience"}),
      key("eval.answers", in(&EvalOptions::answers),
          "How many of the validation samples, from the first, get an answer.")
          .unset_by("all")
          .at_least(1)
          .may_change(),
      key("eval.max_tokens", in(&EvalOptions::max_tokens),
          "The most tokens in an answer. auto is 16 more than the expected one has, and at least 256 for bleu and "
          "judge. For prompts that grpo or distill completes, it is objective.max_tokens.")
          .unset_by("auto")
          .at_least(1)
          .at_most(1 << 20)
          .may_change(),
      key("eval.batch", in(&EvalOptions::batch),
          "Answers that a rank generates at once. More take more memory and less time.")
          .at_least(1)
          .may_change(),
      key("eval.judge_url", in(&EvalOptions::judge_url),
          "The judge's OpenAI-style endpoint, as in http://localhost:8000/v1. Its key is SHARDTUNE_JUDGE_KEY.")
          .unset_by("none")
          .may_change(),
      key("eval.judge_model", in(&EvalOptions::judge_model), "The judge's name at that endpoint.")
          .unset_by("none")
          .may_change(),
      key("eval.judge_prompt", in(&EvalOptions::judge_prompt),
          "A file with the judge's prompt, which may use {prompt}, {expected} and {answer}. auto asks for 1 to 10.")
          .unset_by("auto")
          .may_change(),
      key("eval.judge_timeout", in(&EvalOptions::judge_timeout_ms), "How long to wait for data from the judge.")
          .duration()
          .at_least(100)
          .may_change(),

      key("checkpoint.every", in(&CheckpointOptions::every),
          "Steps between checkpoints. auto is about ten minutes, and 0 is never. Otherwise the last step is saved too.")
          .unset_by("auto")
          .may_change()
          .known_as({"save_steps"}),
      key("checkpoint.keep", in(&CheckpointOptions::keep), "How many checkpoints to keep.").at_least(1).may_change(),
      key("checkpoint.resume", in(&CheckpointOptions::resume),
          "A checkpoint directory to resume from. auto is the output's newest, and none starts at step 1.")
          .special({"auto", "none"})
          .may_change(),
      key("checkpoint.new_samples", in(&CheckpointOptions::new_samples),
          "Whether a run may resume from its checkpoint although its samples have changed.")
          .may_change(),
  };
}

}  // namespace shardtune::recipe
