#include "plan/training_inputs.h"

#include <limits>

#include "base/local_path.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/wrap.h"
#include "eval/metrics.h"
#include "generate/completion_text.h"
#include "optim/schedule.h"
#include "plan/automatic_settings.h"
#include "plan/engine.h"
#include "plan/objective_settings.h"
#include "plan/unlearnt_tokens.h"
#include "reward/settings.h"

namespace shardtune::planning {
namespace {

using Reference = objective::ObjectiveOptions::Reference;

void check_request(const recipe::Recipe& request) {
  require_training_data(request);
  require_local_path(request.parallel.offload_dir.value_or(""), "parallel.offload_dir");
  if (!request.trains_adapter()) return;
  if (request.train.from_scratch) {
    throw InputError("train.from_scratch starts from random weights, which LoRA would leave frozen; set lora.rank=0");
  }
  if (request.train.save_dtype.value_or(recipe::SaveType::kFp32) != recipe::SaveType::kFp32) {
    log::warn("train.save_dtype applies to whole models; the adapter is saved in fp32");
  }
}

Task resolve_task(const recipe::Recipe& request, const Task& asked, const data::LoadedData& data) {
  Task task = resolve_objective({data.resolved, asked.objective, asked.tuning}, data.train);
  objective::ObjectiveOptions& objective = task.objective;
  // With its adapters off, such a model would not be the one that it starts as.
  if (objective.needs_reference() && objective.reference == Reference::kAuto && !request.lora.init.empty())
    objective.reference = Reference::kStart;
  if (objective.name != objective::Loss::kRegression) return task;
  if (!objective.label_scale) objective.label_scale = automatic_label_scale(data.train);
  task.tuning.head_scale = objective.label_unit();
  return task;
}

void check_sampling(const Training& training, const data::LoadedData& data) {
  const objective::ObjectiveOptions& objective = training.objective;
  if (objective.samples() && training.optimizer.sync != optim::Sync::kEveryStep) {
    throw InputError(
        "optimizer.sync lets the replicas' weights drift apart, but a step's completions must come from one model; "
        "leave it out");
  }
  if (objective.name != objective::Loss::kGrpo) return;
  const bool compares_passes = objective.updates > 1 || objective.needs_reference();
  if (compares_passes && (training.tuning.neftune > 0 || training.lora.dropout > 0)) {
    log::warn("grpo will take the noise of {} for a change in the model, in its ratios and its KL term; set it to 0",
              training.tuning.neftune > 0 ? "train.neftune" : "lora.dropout");
  }
  reward::check(objective, training.eval, data.train);
  if (data.validation) reward::check(objective, training.eval, *data.validation);
}

int64_t steps_in(double epochs, const data::SampleOrder& order, const objective::ObjectiveOptions& objective) {
  constexpr double kMost = std::numeric_limits<int32_t>::max();
  constexpr double kRoundingError = 1e-6;  // 0.29 * 100 is just under 29.
  const auto per_epoch = static_cast<double>(order.steps_per_epoch() * objective.steps_per_round());
  return static_cast<int64_t>(std::min(epochs * per_epoch + kRoundingError, kMost));
}

optim::OptimizerOptions resolve_optimizer(const recipe::Recipe& request, const Training& training,
                                          const data::SampleOrder& order) {
  optim::OptimizerOptions optimizer = request.optimizer;
  if (!optimizer.lr) optimizer.lr = automatic_rate(request, training.objective);
  if (optimizer.name == optim::Optimizer::kMuon && optimizer.momentum == 0.9 && optimizer.nesterov == false)
    log::warn("optimizer.momentum and optimizer.nesterov have SGD's defaults; for Muon's, set both to auto");
  optimizer.momentum = optimizer.momentum_factor();
  optimizer.nesterov = optimizer.is_nesterov();
  if (optimizer.min_lr_ratio > 0 && optimizer.schedule == optim::Schedule::kConstant)
    log::warn("optimizer.min_lr_ratio has no effect with optimizer.schedule=constant");
  if (optimizer.warmup_epochs > 0) {
    // A run's recipe.yaml has both keys, and they then agree.
    const int64_t steps = steps_in(optimizer.warmup_epochs, order, request.objective);
    if (optimizer.warmup_steps == 0) optimizer.warmup_steps = steps;
    if (optimizer.warmup_steps != steps)
      log::warn("optimizer.warmup_epochs has no effect, as optimizer.warmup_steps is {}", optimizer.warmup_steps);
    if (optimizer.warmup_steps == 0)
      log::warn("optimizer.warmup_epochs has no effect, as it comes to less than one step");
  }
  const int64_t steps = training.length.steps;
  if (optimizer.warmup_ratio > 0 && optimizer.warmup_steps > 0) {
    log::warn("optimizer.warmup_ratio has no effect, as optimizer.{} is given",
              request.optimizer.warmup_steps > 0 ? "warmup_steps" : "warmup_epochs");
  }
  if (optimizer.warmup_steps >= steps) {
    log::warn("optimizer.warmup_steps is {} but the run has {}, so it never reaches optimizer.lr",
              optimizer.warmup_steps, counted(steps, "step"));
  } else if (optim::warmup_length(optimizer, steps) >= steps) {
    log::warn("optimizer.warmup_ratio takes the whole run of {}, so it never reaches optimizer.lr",
              counted(steps, "step"));
  }
  return optimizer;
}

// About ten times in a run, but never so often that it takes over a tenth of the time. A forward pass costs a third
// of a step, and writing a token about five times as much as reading one.
int64_t validation_interval(const data::LoadedData& data, const recipe::Recipe& request, const data::SampleOrder& order,
                            int64_t steps) {
  if (!data.validation) return 0;
  const recipe::EvalOptions& options = request.eval;
  const int64_t step_tokens = ceil_div(data.train.tokens(), order.steps_for_all());
  const int64_t answers = std::min(options.answers.value_or(data.validation->size()), data.validation->size());
  const int64_t written =
      eval::wants_answers(options) ? data.validation->trained_tokens() * answers / data.validation->size() : 0;
  // A completion that is also trained on costs about twice as much as one that is not.
  const int64_t step_completions = std::ssize(order.samples(1)) * request.objective.completions();
  const int64_t affordable = data.train.task() == data::Task::kPrompts
                                 ? ceil_div(5 * answers, step_completions)
                                 : ceil_div(3 * (data.validation->tokens() + 5 * written), step_tokens);
  const int64_t interval = std::max(ceil_div(steps, 10), affordable);
  // Patience must be able to run out by a third of the run, whatever that costs.
  return options.patience ? std::clamp<int64_t>(steps / 3 / (*options.patience + 1), 1, interval) : interval;
}

int64_t resolve_eval_every(const recipe::Recipe& request, const data::LoadedData& data, const data::SampleOrder& order,
                           int64_t steps) {
  const recipe::TrainOptions& train = request.train;
  if (!data.validation) {
    if (train.eval_every > 0) log::warn("train.eval_every has no effect without data.validation");
    if (train.eval_epochs) log::warn("train.eval_epochs has no effect without data.validation");
  } else if (train.eval_epochs) {
    const int64_t by_epochs = std::max<int64_t>(steps_in(*train.eval_epochs, order, request.objective), 1);
    const int64_t every = train.eval_every.value_or(by_epochs);
    if (every != by_epochs) log::warn("train.eval_epochs has no effect, as train.eval_every is {}", every);
    return every;
  }
  return train.eval_every ? *train.eval_every : validation_interval(data, request, order, steps);
}

model::LoraOptions settings_of(const model::Adapter& adapter, const model::LoraOptions& given,
                               const model::Config& config) {
  model::LoraOptions own = given;
  own.rank = adapter.rank;
  own.alpha = adapter.alpha;
  own.targets = adapter.targets(config);
  own.rslora = adapter.rank_stabilised;
  own.dora = adapter.dora;
  own.dropout = adapter.dropout;
  const bool alpha_given = given.alpha != 2 * static_cast<double>(given.rank);
  if ((given.rank != 0 && given.rank != own.rank) || (alpha_given && given.alpha != own.alpha) ||
      (!given.targets.empty() && given.targets != own.targets)) {
    log::warn("lora.init has its own rank ({}), alpha ({}) and targets, which replace the recipe's", own.rank,
              own.alpha);
  }
  return own;
}

// Pins a teacher on the Hub to its commit.
void add_second_model(Training& training, const ModelSettings& settings, const data::LoadedData& data) {
  training.second = SecondModel::describe(as_recipe(training), settings, settings.describe());
  if (!training.second || !training.second->is_teacher()) return;
  const SecondModel& teacher = *training.second;
  teacher.check_shares_tokens(settings, data.format);
  teacher.check_fits(data.train, settings, training.objective);
  if (data.validation) teacher.check_fits(*data.validation, settings, training.objective);
  if (const std::string& commit = teacher.settings.source.commit(); !commit.empty())
    training.objective.teacher_revision = commit;
}

}  // namespace

TrainingInputs TrainingInputs::read(const recipe::Recipe& request, int threads) {
  check_request(request);
  const Arithmetic arithmetic = resolve_arithmetic(request, /*training=*/true);
  ModelSettings settings(request);
  const data::ChatFormat format = load_format(settings.source, request);
  std::string tokenizer_digest = digest_of_tokenizer(format);
  const Task asked = task_for(request, settings);
  data::LoadedData data = data::load_data(asked.data, format, request.seed, threads);

  const Length length = resolve_length(request, data.train.part_sizes());
  data::SampleOrder order(data.train.part_sizes(), length.batch, request.seed, request.data);
  Training training = Training::of(request, resolve_task(request, asked, data), arithmetic, length);
  check_eval_settings(request.eval, data.train.task(), training.objective);
  check_sampling(training, data);
  settings.check_fits(data.train);
  if (data.validation) settings.check_fits(*data.validation);
  training.length.eval_every = resolve_eval_every(request, data, order, length.steps);
  training.optimizer = resolve_optimizer(request, training, order);
  if (!settings.source.commit().empty()) training.revision = settings.source.commit();

  // Only now is the head's size known.
  if (training.objective.has_head()) settings = ModelSettings(as_recipe(training));
  if (settings.adapter && settings.adapter_folder) {
    const bool asks_for_base = training.objective.needs_reference() && training.objective.reference == Reference::kBase;
    if (asks_for_base && !refers_to_base(training.objective, settings.describe())) {
      log::warn(
          "objective.reference=base has no effect, as lora.init changes more than adapters that can be turned off");
    }
    training.lora = settings_of(*settings.adapter, request.lora, settings.config);
  }
  add_second_model(training, settings, data);
  return {std::move(training), std::move(settings), std::move(tokenizer_digest), std::move(data), std::move(order)};
}

namespace {

InputsAndWeights open_trained_weights(const recipe::Recipe& request, TrainingInputs inputs) {
  Training& training = inputs.training;
  ModelFiles files = ModelFiles::open(inputs.settings, request, /*training=*/true);
  training.save_type = save_type(request, files.architecture);
  const std::optional<model::Adapter>& adapter = files.architecture.adapter;
  if (!adapter || !training.lora.token_rows.empty()) return {std::move(inputs), std::move(files)};

  const bool trains_whole =
      adapter->whole.contains(inputs.settings.config.embedding_module()) || adapter->whole.contains(model::kHeadModule);
  const bool may_train_rows = !inputs.settings.adapter_folder && !trains_whole && !training.objective.has_head();
  std::vector<text::TokenId> ids;
  if (inputs.data.has_chats && may_train_rows) ids = unlearnt_markers(inputs.data.format, files);
  if (ids.empty()) {
    training.lora.token_rows = {"none"};
    return {std::move(inputs), std::move(files)};
  }
  for (const text::TokenId id : ids) training.lora.token_rows.push_back(std::to_string(id));
  log::summary("the base never learnt {}, so those rows of its vocabulary are trained too",
               inputs.data.format.tokenizer().decode(ids, /*skip_special=*/false));
  inputs.settings = ModelSettings(as_recipe(training));
  ModelFiles with_rows = ModelFiles::open(inputs.settings, request, /*training=*/true);
  return {std::move(inputs), std::move(with_rows)};
}

}  // namespace

InputsAndWeights open_weights(const recipe::Recipe& request, TrainingInputs inputs) {
  InputsAndWeights opened = open_trained_weights(request, std::move(inputs));
  Training& training = opened.inputs.training;
  // Only now is it known whether the adapter trains rows of the vocabulary, and so cannot be turned off.
  const std::shared_ptr<SecondModel> second =
      SecondModel::describe(as_recipe(training), opened.inputs.settings, opened.files.architecture);
  if (second) second->open_weights();
  training.second = second;
  return opened;
}

void InputsAndWeights::prepare_for_chats() {
  const bool starts_from_base = !inputs.training.from_scratch && !inputs.settings.adapter_folder;
  const bool learns_to_answer =
      inputs.data.has_chats && inputs.training.objective.name == objective::Loss::kCrossEntropy;
  if (!starts_from_base || !learns_to_answer) return;
  start_end_of_turn_as_eos(inputs.data.format, generate::configured_stop_tokens(inputs.settings.source.folder()),
                           files);
}

void require_training_data(const recipe::Recipe& recipe) {
  if (recipe.data.train.empty()) throw InputError("`data.train` is not set; add a file, as in data.train=train.csv");
}

int64_t bytes_of(const data::LoadedData& data) {
  // Reading holds a row a few times over, which only for a huge one is more than training needs anyway.
  constexpr int64_t kCopies = 6;
  constexpr int64_t kOrdinaryRowBytes = 1 << 20;
  const int64_t row = std::max(data.train.row_counts().largest_bytes,
                               data.validation ? data.validation->row_counts().largest_bytes : 0);
  // Validation takes all its samples at once.
  return data.train.resident_bytes() + (data.validation ? data.validation->stored_bytes() : 0) +
         (row > kOrdinaryRowBytes ? kCopies * row : 0);
}

}  // namespace shardtune::planning
