#include "job/train.h"

#include "base/log.h"
#include "base/quantity.h"
#include "base/random.h"
#include "base/spelling.h"
#include "data/preview.h"
#include "job/launcher.h"
#include "job/run_folder.h"
#include "job/training_loop.h"

namespace shardtune::job {
namespace {

// Tells one set of samples from another. Stored in run folders, so it must never change.
std::string digest(const data::LoadedData& data) {
  RandomStream hash(0);
  for (const data::Dataset* set : {&data.train, data.validation ? &*data.validation : nullptr}) {
    for (int64_t index = 0; set != nullptr && index < set->size(); ++index) {
      const data::Sample sample = (*set)[index];
      hash = hash.at(sample.size());
      for (int64_t i = 0; i < sample.size(); ++i) {
        hash = hash.at(uint64_t{static_cast<uint32_t>(sample.input_ids[i])} << 32 |
                       static_cast<uint32_t>(sample.labels[i]));
      }
    }
    hash = hash.at("end of set");
  }
  return fmt::format("{:016x}", hash.bits(0));
}

// What `auto` chose when the run began holds on any machine and day.
void keep_earlier_choices(recipe::Recipe& recipe, const recipe::Recipe& earlier) {
  if (!recipe.train.precision) recipe.train.precision = earlier.train.precision;
  if (!recipe.train.save_dtype && recipe.lora.rank == earlier.lora.rank)
    recipe.train.save_dtype = earlier.train.save_dtype;
  if (recipe.model == earlier.model && recipe.revision == "main") recipe.revision = earlier.revision;
}

void announce(const TrainingPlan& plan, const model::Architecture& model) {
  const int64_t trained = model.trained_parameter_count();
  log::info("steps: {}, of {} ({:.3g} epochs)", format_count(plan.steps),
            counted(std::min(plan.recipe.train.batch, plan.data.train.size()), "sample"),
            static_cast<double>(plan.steps) / static_cast<double>(plan.order.steps_per_epoch()));
  log::info("trained parameters: {} ({})", format_count(trained),
            model.adapter ? fmt::format("LoRA of rank {} on {} frozen", model.adapter->rank,
                                        format_count(model.parameter_count() - trained))
                          : "all weights");
  log::info("layout: {} x {}, {}; {} products on {} kernels; micro-batches of up to {} tokens{}",
            counted(plan.ranks, "rank"), counted(threads_per_rank(plan.ranks), "thread"),
            plan.ranks > 1 ? "sharding optim_grads_params" : "nothing to shard",
            ops::name_of(plan.engine.decoder.compute),
            plan.engine.kernels == recipe::KernelChoice::kTuned ? "tuned" : "portable",
            format_count(plan.engine.decoder.micro_batch_tokens), plan.engine.decoder.recompute ? ", recomputed" : "");
}

void show_how_to_try(const TrainingPlan& plan, const fs::path& result) {
  const std::string program = shell_quote(program_invocation_name);
  if (!plan.format.has_tokenizer()) {
    log::info("try it: {} eval {} data.validation=FILE", program, shell_quote(result.string()));
    return;
  }
  const bool chats =
      plan.recipe.data.format == data::Format::kPromptAnswer || plan.recipe.data.format == data::Format::kMessages;
  log::info("try it: {} generate {} {}", program, shell_quote(result.string()),
            chats ? "--prompt 'Your question'" : "--raw --prompt 'The start of a text'");
}

}  // namespace

fs::path train(recipe::Recipe recipe, int ranks) {
  RunFolder folder(output_folder(recipe));
  if (const auto& earlier = folder.earlier_recipe()) keep_earlier_choices(recipe, *earlier);
  TrainingPlan plan(std::move(recipe), ranks);
  const std::string data_digest = digest(plan.data);
  folder.check_same_run(plan.recipe, data_digest);
  if (const std::optional<fs::path> result = folder.result()) {
    log::info("this run has already finished; its result is {}", result->string());
    show_how_to_try(plan, *result);
    return *result;
  }

  const ModelFiles files = plan.open_weights();
  folder.claim();
  folder.check_same_run(plan.recipe, data_digest);
  if (const std::optional<fs::path> result = folder.result()) return *result;
  if (folder.earlier_recipe()) log::info("{} holds an unfinished run; starting it again", folder.path().string());
  folder.start(plan.recipe, data_digest);
  announce(plan, files.architecture);

  fs::path result = folder.path() / (files.architecture.adapter ? "adapter" : "model");
  run_ranks(ranks, [&](comm::Group& group) { run_training(plan, files, folder.path(), result, group); });
  log::info("saved {}", result.string());
  show_how_to_try(plan, result);
  return result;
}

void show_data(const recipe::Recipe& recipe, bool as_json) {
  require_training_data(recipe);
  const hub::ModelSource source = fetch_model_settings(recipe);
  const data::ChatFormat format = load_format(source, recipe);
  const data::Dataset samples = data::load_data(recipe.data, format, recipe.seed, threads_per_rank(1)).train;
  if (as_json) {
    data::print_samples_as_json(samples, stdout);
  } else {
    data::print_preview(samples, format, stdout);
  }
}

}  // namespace shardtune::job
