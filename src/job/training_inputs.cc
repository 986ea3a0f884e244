#include "job/training_inputs.h"

#include "base/log.h"
#include "base/quantity.h"
#include "job/engine.h"

namespace shardtune::job {
namespace {

using recipe::SaveType;

recipe::Recipe checked(recipe::Recipe recipe) {
  require_training_data(recipe);
  const bool lora = recipe.lora.rank > 0 || !recipe.lora.init.empty();
  if (lora && recipe.train.from_scratch) {
    throw InputError("train.from_scratch starts from random weights, which LoRA would leave frozen; set lora.rank=0");
  }
  if (lora && recipe.train.save_dtype.value_or(SaveType::kFp32) != SaveType::kFp32) {
    log::warn("train.save_dtype applies to whole models; the adapter is saved in fp32");
  }
  if (lora) recipe.train.save_dtype = SaveType::kFp32;
  resolve_arithmetic(recipe, /*training=*/true);
  return recipe;
}

// About ten times in a run, but never so often that it takes over a tenth of the time. A forward pass costs a third
// of a step.
int64_t validation_interval(const data::LoadedData& data, const data::SampleOrder& order, int64_t steps) {
  if (!data.validation) return 0;
  const int64_t step_tokens = ceil_div(data.train.tokens(), order.steps_per_epoch());
  return std::max(ceil_div(steps, 10), ceil_div(3 * data.validation->tokens(), step_tokens));
}

model::LoraOptions settings_of(const model::Adapter& adapter, const model::LoraOptions& given,
                               const model::Config& config) {
  model::LoraOptions own{adapter.rank, adapter.alpha, adapter.targets(config), given.init};
  const bool alpha_given = given.alpha != 2 * static_cast<double>(given.rank);
  if ((given.rank != 0 && given.rank != own.rank) || (alpha_given && given.alpha != own.alpha) ||
      (!given.targets.empty() && given.targets != own.targets)) {
    log::warn("lora.init has its own rank ({}), alpha ({}) and targets, which replace the recipe's", own.rank,
              own.alpha);
  }
  if (adapter.dropout > 0) log::warn("lora.init asks for a dropout of {}, which is not applied", adapter.dropout);
  return own;
}

}  // namespace

TrainingInputs::TrainingInputs(recipe::Recipe given, int threads)
    : recipe(checked(std::move(given))),
      settings(recipe),
      format(load_format(settings.source, recipe)),
      data(data::load_data(recipe.data, format, recipe.seed, threads)),
      order(data.train.size(), recipe.train.batch, recipe.seed, recipe.data.shuffle),
      steps(recipe.train.steps.value_or(recipe.train.epochs * order.steps_per_epoch())) {
  settings.check_fits(data.train);
  if (data.validation) settings.check_fits(*data.validation);
  if (settings.config.attention_dropout > 0) log::warn("config.json asks for attention dropout, which is not applied");
  if (!data.validation && recipe.train.eval_every > 0)
    log::warn("train.eval_every has no effect without data.validation");
  if (recipe.optimizer.warmup_steps >= steps) {
    log::warn("optimizer.warmup_steps is {} but the run has {}, so it never reaches optimizer.lr",
              recipe.optimizer.warmup_steps, counted(steps, "step"));
  }

  recipe.output = output_folder(recipe);
  recipe.data = data.resolved;
  if (!settings.source.commit().empty()) recipe.revision = settings.source.commit();
  if (!recipe.train.eval_every) recipe.train.eval_every = validation_interval(data, order, steps);
  if (settings.adapter && settings.adapter_folder)
    recipe.lora = settings_of(*settings.adapter, recipe.lora, settings.config);
}

fs::path output_folder(const recipe::Recipe& recipe) {
  if (recipe.output) return *recipe.output;
  const fs::path model = (fs::current_path() / recipe.model / "").lexically_normal().parent_path().filename();
  return fs::path("runs") / (model.string() + "-" + fs::path(recipe.data.train).stem().string());
}

fs::path result_folder(const recipe::Recipe& recipe) {
  return output_folder(recipe) / (recipe.lora.rank > 0 || !recipe.lora.init.empty() ? "adapter" : "model");
}

void require_training_data(const recipe::Recipe& recipe) {
  if (recipe.data.train.empty()) throw InputError("`data.train` is not set; add a file, as in data.train=train.csv");
}

int64_t bytes_of(const data::LoadedData& data) {
  constexpr int64_t kIdAndLabel = 2 * sizeof(data::TokenId);
  return (data.train.tokens() + (data.validation ? data.validation->tokens() : 0)) * kIdAndLabel;
}

}  // namespace shardtune::job
