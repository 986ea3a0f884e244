#include "comparison/contest.h"

#include <algorithm>

#include "base/progress.h"
#include "comparison/trial.h"
#include "infer/teacher.h"
#include "plan/objective_settings.h"
#include "reward/settings.h"

namespace shardtune::comparison {
namespace {

using infer::ModelInUse;
using objective::Loss;
using Setting = Contest::Setting;

constexpr int64_t kMostAnswerTokens = 256;
// From disk, every pass over the weights is slow, so there is one batch of short answers.
constexpr int64_t kStreamedRows = 32;
constexpr int64_t kStreamedAnswerTokens = 64;
constexpr int64_t kProgressUnits = 1000;  // For each model.

bool is_offloaded(const recipe::Recipe& recipe) {
  return recipe.parallel.offload.value_or(shard::Offload::kNone) != shard::Offload::kNone;
}

// As it is saved if that fits. Otherwise on its base in NF4 if it was trained so, or else streamed from its files.
ModelInUse within_memory(ModelInUse model, const recipe::Recipe& trained_with, int64_t longest) {
  if (model.recipe.parallel.offload) return model;
  if (trained_with.parallel.offload != shard::Offload::kDisk) {
    if (fits_in_memory(model, longest)) return model;
    ModelInUse quantised = model;
    quantised.recipe.lora.quantize = trained_with.lora.quantize;
    if (quantised.recipe.lora.quantize != model.recipe.lora.quantize && fits_in_memory(quantised, longest))
      return quantised;
  }
  model.recipe.parallel.offload = shard::Offload::kDisk;
  return model;
}

// Other arithmetic in one of two models would pass for something learnt.
ModelInUse computing_like(ModelInUse model, const recipe::Recipe& other) {
  model.recipe.device = other.device;
  model.recipe.parallel = other.parallel;
  model.recipe.train.precision = other.train.precision;
  model.recipe.train.kernels = other.train.kernels;
  return model;
}

RowLimits limits_for(const Setting& setting, const recipe::Recipe& tuned) {
  const objective::ObjectiveOptions& objective = setting.scored.task.objective;
  RowLimits limits{setting.rows, is_offloaded(tuned) ? kStreamedAnswerTokens : kMostAnswerTokens,
                   setting.settings.config.max_positions};
  if (!limits.rows && is_offloaded(tuned)) limits.rows = kStreamedRows;
  if (objective.samples()) limits.answer_tokens = std::min(limits.answer_tokens, objective.max_tokens);
  // A reward may look at an answer's end.
  if (objective.name == Loss::kGrpo) limits.answer_tokens = objective.max_tokens;
  limits.answer_tokens = tuned.eval.max_tokens.value_or(limits.answer_tokens);
  return limits;
}

// Makes the teacher's answers the expected ones. `texts` then holds the rows' tokens.
void ask_teacher(const Setting& setting, const Trial& trial, Rows& rows, std::list<unit::OwnedSequence>& texts) {
  const data::Dataset& set = setting.scored.set;
  const recipe::Recipe student = planning::with_task(setting.tuned.recipe, setting.scored.task);
  ModelInUse teacher{.recipe = infer::open_teacher(student, setting.settings, setting.format, set)->recipe};
  teacher = within_memory(computing_like(teacher, student), {}, set.longest_sample());
  const Attempts taught = trial.run(teacher, "the teacher");
  rows.kind = Kind::kAnswers;
  for (size_t i = 0; i < taught.size(); ++i) {
    // A teacher's head may have more padding rows than its student's.
    const std::vector<int32_t>& ids = taught[i].ids;
    const auto end = std::ranges::find_if(ids, [&](int32_t id) { return id >= setting.settings.config.vocabulary; });
    Row& row = rows.all[i];
    row.expected = taught[i].answer;
    if (end == ids.begin()) continue;
    row.sample = {texts.emplace_back(unit::OwnedSequence::of(row.prompt_ids, {ids.begin(), end})).view()};
  }
}

// Nothing if the run made its own head, as the base then has nothing to say.
std::optional<ModelInUse> find_base(const Setting& setting, const ModelInUse& tuned) {
  ModelInUse base = infer::find_start(tuned, setting.settings.adapter.has_value(), "");
  const model::ScoreHead& head = setting.settings.config.head;
  if (head.outputs > 0) {
    recipe::Recipe bare{.model = base.recipe.model, .revision = base.recipe.revision};
    bare.lora.init = base.recipe.lora.init;
    const model::ScoreHead first = planning::ModelSettings(bare).config.head;
    if (first.outputs != head.outputs || first.labels != head.labels || first.problem != head.problem ||
        base.recipe.train.from_scratch)
      return std::nullopt;
    if (!bare.lora.init.empty()) bare.lora.quantize = base.recipe.lora.quantize;
    base.recipe = bare;
  }
  return computing_like(base, tuned.recipe);
}

Rival constant_rival(const Setting& setting, Contest& contest) {
  const data::Dataset& set = setting.scored.set;
  const bool knows_training = setting.training != nullptr && setting.training->classes() == set.classes();
  if (!knows_training)
    contest.notes.emplace_back("The baseline is taken from these rows' own labels, which favours it.");
  const Attempts attempts(contest.rows.all.size(),
                          {.outputs = constant_outputs(knows_training ? *setting.training : set)});
  if (contest.rows.kind == Kind::kNumbers) return {"Always the average", "always giving the average", attempts};
  return {"Always the commonest label", "always giving the commonest label", attempts};
}

}  // namespace

Contest Contest::hold(const Setting& setting) {
  const auto& [task, set] = setting.scored;
  const ModelInUse tuned = within_memory(setting.tuned, setting.trained_with, set.longest_sample());
  std::optional<generate::CompletionText> text;
  if (setting.format.has_tokenizer())
    text.emplace(setting.format,
                 planning::folder_with("generation_config.json", setting.settings.source, tuned.recipe));
  Contest contest{.rows = choose_rows(set, text ? &*text : nullptr, limits_for(setting, tuned.recipe)),
                  .is_quantised = tuned.recipe.lora.quantize != model::LoraOptions::Quantize::kNone};
  const Loss loss = task.objective.name;
  contest.rows.sums_log_probs = loss != Loss::kSimPo && loss != Loss::kOrpo && loss != Loss::kIpo;
  const bool has_teacher = loss == Loss::kDistill && task.objective.samples();
  if (task.objective.samples()) setting.format.tokenizer();  // Throws if there is none.
  if (loss == Loss::kGrpo) reward::check(task.objective, tuned.recipe.eval, set);
  const auto rewards =
      loss == Loss::kGrpo ? std::make_unique<reward::Rewards>(task.objective, tuned.recipe.eval) : nullptr;

  std::optional<ModelInUse> base;
  try {
    base = find_base(setting, tuned);
  } catch (const InputError& error) {
    if (!set.is_labelled()) contest.notes.push_back(fmt::format("The base cannot be used: {}.", error.what()));
  }

  const int64_t units = kProgressUnits * (1 + (has_teacher ? 1 : 0) + (base ? 1 : 0));
  Progress progress("report", units);
  int64_t finished = 0;
  const auto show = [&](double done, const std::string& detail) {
    progress.update(finished + static_cast<int64_t>(done * (kProgressUnits - 1)), detail);
  };
  const Trial trial{contest.rows, text ? &*text : nullptr, rewards.get(), show};
  if (has_teacher) {
    ask_teacher(setting, trial, contest.rows, contest.taught);
    contest.expected = "The teacher's answer";
    finished += kProgressUnits;
  }
  if (base) {
    contest.rival = Rival::start_of(base->recipe);
    contest.rival->attempts = trial.run(*base, contest.rival->phrase);
    finished += kProgressUnits;
  } else if (set.is_labelled()) {
    contest.rival = constant_rival(setting, contest);
  }
  contest.tuned = trial.run(tuned, "the tuned model");
  progress.update(units, "done");
  return contest;
}

}  // namespace shardtune::comparison
