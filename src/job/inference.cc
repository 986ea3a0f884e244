#include "job/inference.h"

#include <algorithm>

#include "base/log.h"
#include "base/spelling.h"
#include "job/device.h"
#include "job/local_replicas.h"
#include "job/run_folder.h"

namespace shardtune::job {
namespace {

void check_overrides(std::span<const std::string> overrides, Use use) {
  std::vector<std::string_view> heeded = {"model=",           "revision=",      "seed=",
                                          "device=",          "data.template=", "lora.quantize=",
                                          "train.precision=", "train.kernels=", "train.micro_batch_tokens=",
                                          "parallel.offload="};
  if (use == Use::kScore) heeded.insert(heeded.end(), {"data.", "objective.", "eval."});
  for (const std::string& given : overrides) {
    const auto is_heeded = [&](std::string_view start) { return given.starts_with(start); };
    if (std::ranges::any_of(heeded, is_heeded) && !given.starts_with("eval.best=")) continue;
    log::warn("{} has no effect on {}", given, use == Use::kScore ? "eval" : "generate or chat");
  }
}

}  // namespace

ModelInUse find_model(const std::string& model, std::span<const std::string> overrides, Use use) {
  if (model.starts_with("model="))
    throw InputError("write the model by itself here: {}", model.substr(model.find('=') + 1));
  for (const std::string& word : overrides) {
    if (word.find('=') != std::string::npos) continue;
    throw InputError("\"{}\" is not key=value; did you mean {}?", word,
                     (use == Use::kScore ? "data.validation=" : "--prompt ") + shell_quote(word));
  }
  ModelInUse found;
  recipe::Recipe start{.model = model};
  if (const fs::path folder = furthest_local_replica(model); RunFolder::holds_run(folder)) {
    const RunFolder run(folder);
    const std::optional<fs::path> result = run.result();
    const std::optional<Fingerprint>& earlier = run.earlier();
    if (!result || !earlier) {
      throw InputError("the run in {} has not finished, and so has no model or adapter; train it to its end", model);
    }
    if (!run.is_finished()) log::warn("the run in {} has gone on since it saved {}", model, result->string());
    const recipe::Recipe trained = recipe::read_recipe(run.path() / RunFolder::kRecipeFile, {});
    start = {.model = *result, .seed = trained.seed, .data = trained.data, .objective = trained.objective};
    found.run = run.path();
    // The result carries the template, wherever its file has gone since.
    start.data.chat_template = "auto";
    found.run_data_digest = earlier->data;
    recipe::Recipe bare{.data = {.max_length = trained.data.max_length}};
    if (trained.objective.has_head()) bare.data.task = trained.data.task;
    for (const std::string& given : overrides) {
      if (given.starts_with("data.") || given.starts_with("objective.name=")) recipe::assign(bare, given);
    }
    found.without_run_columns = bare.data;
  }
  std::string adapter;
  if (std::error_code unreadable; fs::exists(fs::path(start.model) / model::kAdapterConfigFile, unreadable)) {
    adapter = start.model;
    const model::AdapterBase base = model::AdapterBase::read(adapter);
    start.model = base.name;
    if (!base.revision.empty()) start.revision = base.revision;
  }

  recipe::Recipe recipe = recipe::read_recipe(std::nullopt, overrides, start);
  check_overrides(overrides, use);
  if (adapter.empty() && recipe.model != start.model) {
    throw InputError("model={} names the base of an adapter, but {} is not an adapter; leave it out", recipe.model,
                     model);
  }
  if (recipe.model != start.model && recipe.revision == start.revision) recipe.revision = "main";
  if (!adapter.empty() &&
      (recipe.model.empty() || (recipe.model.find_first_of("/.") == 0 && !fs::exists(recipe.model)))) {
    throw InputError("the base model of {} is not at \"{}\"; say where it is with model=FOLDER", adapter, recipe.model);
  }
  recipe.lora = {.init = adapter, .quantize = recipe.lora.quantize};
  recipe.train.from_scratch = false;
  recipe.eval.best.clear();
  found.recipe = recipe;
  return found;
}

EngineOptions inference_options(recipe::Recipe recipe, int64_t longest_sample) {
  require_device(recipe);
  resolve_arithmetic(recipe, /*training=*/false);
  recipe.parallel = {.offload = recipe.parallel.offload};
  EngineOptions options = EngineOptions::from(recipe);
  constexpr int64_t kMostUseful = 65536;
  options.decoder.micro_batch_tokens =
      std::max(std::min(options.batching.micro_batch_tokens, kMostUseful), longest_sample);
  options.decoder.pass_tokens = options.decoder.micro_batch_tokens;
  return options;
}

}  // namespace shardtune::job
