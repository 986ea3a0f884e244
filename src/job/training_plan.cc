#include "job/training_plan.h"

#include "base/log.h"
#include "base/quantity.h"
#include "job/launcher.h"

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
  return recipe;
}

// About ten times in a run, but never so often that it takes over a tenth of the time. A forward pass costs a third
// of a step.
int64_t validation_interval(const data::LoadedData& data, const data::SampleOrder& order, int64_t steps) {
  if (!data.validation) return 0;
  const int64_t step_tokens = ceil_div(data.train.tokens(), order.steps_per_epoch());
  return std::max(ceil_div(steps, 10), ceil_div(3 * data.validation->tokens(), step_tokens));
}

int64_t longest_sample(const data::LoadedData& data) {
  return std::max(data.train.longest_sample(), data.validation ? data.validation->longest_sample() : 0);
}

}  // namespace

TrainingPlan::TrainingPlan(recipe::Recipe given, int rank_count)
    : recipe(checked(std::move(given))),
      ranks(rank_count),
      settings(recipe),
      format(load_format(settings.source, recipe)),
      data(data::load_data(recipe.data, format, recipe.seed, threads_per_rank(1))),
      order(data.train.size(), recipe.train.batch, recipe.seed, recipe.data.shuffle),
      steps(recipe.train.steps.value_or(recipe.train.epochs * order.steps_per_epoch())),
      engine(EngineOptions::resolve(recipe.train, ranks, longest_sample(data), /*training=*/true)) {
  settings.check_fits(data.train);
  if (data.validation) settings.check_fits(*data.validation);
  if (settings.config.attention_dropout > 0) log::warn("config.json asks for attention dropout, which is not applied");

  recipe.output = output_folder(recipe);
  recipe.data = data.resolved;
  if (!settings.source.commit().empty()) recipe.revision = settings.source.commit();
  if (!recipe.train.eval_every) recipe.train.eval_every = validation_interval(data, order, steps);
  if (settings.adapter && settings.adapter_folder) {
    const model::Adapter& adapter = *settings.adapter;
    if (recipe.lora.rank != 0 && recipe.lora.rank != adapter.rank) {
      log::warn("lora.init has the rank {}, which replaces lora.rank={}", adapter.rank, recipe.lora.rank);
    }
    if (adapter.dropout > 0) log::warn("lora.init asks for a dropout of {}, which is not applied", adapter.dropout);
    recipe.lora = {adapter.rank, adapter.alpha, adapter.targets(settings.config), recipe.lora.init};
  }
}

ModelFiles TrainingPlan::open_weights() {
  ModelFiles files = ModelFiles::open(settings, recipe, /*training=*/true);
  const ops::DType stored = files.stored_type();
  const SaveType as_stored = stored == ops::DType::kBF16  ? SaveType::kBf16
                             : stored == ops::DType::kF16 ? SaveType::kFp16
                                                          : SaveType::kFp32;
  recipe.train.save_dtype = recipe.train.save_dtype.value_or(as_stored);
  return files;
}

fs::path output_folder(const recipe::Recipe& recipe) {
  if (recipe.output) return *recipe.output;
  const fs::path model = (fs::current_path() / recipe.model / "").lexically_normal().parent_path().filename();
  return fs::path("runs") / (model.string() + "-" + fs::path(recipe.data.train).stem().string());
}

void require_training_data(const recipe::Recipe& recipe) {
  if (recipe.data.train.empty()) throw InputError("`data.train` is not set; add a file, as in data.train=train.csv");
}

}  // namespace shardtune::job
