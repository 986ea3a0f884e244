#include "recipe/key_tables.h"

namespace shardtune::recipe {
namespace {

using objective::Loss;
using objective::ObjectiveOptions;

data::Task task_of(const ObjectiveOptions& objective) {
  if (objective.is_preference()) return data::Task::kPreference;
  if (objective.has_head()) return objective.name == Loss::kRegression ? data::Task::kNumber : data::Task::kClass;
  return objective.name == Loss::kAuto ? data::Task::kAuto : data::Task::kNextToken;
}

// The objective also says how the data is read.
KeyBuilder with_task(Key key) {
  key.set = [set = key.set](Recipe& recipe, const Setting& setting) {
    set(recipe, setting);
    recipe.data.task = task_of(recipe.objective);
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
                        {"classification", Loss::kClassification},
                        {"regression", Loss::kRegression}},
                       "The loss. auto is dpo for preferences, and otherwise cross_entropy."))
          .known_as({"loss_type", "loss_function"}),
      choice("objective.average", in(&ObjectiveOptions::average),
             {{"token", ObjectiveOptions::Average::kToken}, {"sample", ObjectiveOptions::Average::kSample}},
             "Whether each trained token or each sample weighs the same in cross_entropy."),
      key("objective.beta", in(&ObjectiveOptions::beta),
          "A preference's reward is beta times a log-probability. auto is 2 for simpo, and otherwise 0.1.")
          .unset_by("auto")
          .above(0),
      key("objective.gamma", in(&ObjectiveOptions::gamma), "The margin that simpo wants between the rewards.")
          .known_as({"simpo_gamma"}),
      key("objective.nll_weight", in(&ObjectiveOptions::nll_weight),
          "The weight of the chosen answers' cross-entropy, added to a preference's loss. auto is 1 for cpo, and "
          "otherwise 0.")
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
             "The reference model of dpo, ipo and hinge. auto is the model before step 1, with lora.init; start also "
             "precomputes its log-probabilities. base leaves out lora.init."),
      choice("objective.error", in(&ObjectiveOptions::error),
             {{"squared", ObjectiveOptions::Error::kSquared}, {"absolute", ObjectiveOptions::Error::kAbsolute}},
             "What regression minimises."),
      key("objective.label_scale", in(&ObjectiveOptions::label_scale),
          "What regression divides its labels by while it trains. auto depends on their size. Scores and the result "
          "are in the labels' own units.")
          .unset_by("auto")
          .above(0)
          .at_most(1e20),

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
          "Early stopping: the run ends after this many validations without a better eval.best, or else loss.")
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
          "judge.")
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
