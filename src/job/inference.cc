#include "job/inference.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/log.h"
#include "base/quantity.h"
#include "data/load.h"
#include "generate/generator.h"
#include "job/engine.h"
#include "job/launcher.h"
#include "job/run_folder.h"

namespace shardtune::job {
namespace {

void check_overrides(std::span<const std::string> overrides) {
  constexpr std::array kHeeded = {"data.",   "model=",           "revision=",      "seed=",
                                  "device=", "train.precision=", "train.kernels=", "train.micro_batch_tokens="};
  for (const std::string& given : overrides) {
    if (std::ranges::any_of(kHeeded, [&](const char* start) { return given.starts_with(start); })) continue;
    log::warn("{} concerns only training, and has no effect here", given);
  }
}

data::Dataset load_validation(const recipe::Recipe& recipe, const data::ChatFormat& format) {
  const int threads = threads_per_rank(1);
  if (!recipe.data.validation.empty()) return data::load_file(recipe.data.validation, recipe.data, format, threads);
  if (recipe.data.validation_fraction > 0 && !recipe.data.train.empty()) {
    if (auto held_out = data::load_data(recipe.data, format, recipe.seed, threads).validation)
      return std::move(*held_out);
  }
  throw InputError("there is nothing to score; add a file, as in data.validation=test.csv");
}

generate::CompletionText completion_text(const data::ChatFormat& format, const ModelSettings& settings,
                                         const recipe::Recipe& recipe) {
  return {format, folder_with("generation_config.json", settings.source, recipe)};
}

}  // namespace

recipe::Recipe recipe_for_model(const std::string& model, std::span<const std::string> overrides) {
  recipe::Recipe start{.model = model};
  if (RunFolder::holds_run(model)) {
    const RunFolder run(model);
    const std::optional<fs::path> result = run.result();
    const std::optional<recipe::Recipe>& trained = run.earlier_recipe();
    if (!result || !trained) {
      throw InputError("the run in {} has not finished, and so has no model or adapter; train it to its end", model);
    }
    start = {.model = *result, .seed = trained->seed, .data = trained->data};
    // The result carries the template, wherever its file has gone since.
    start.data.chat_template = "auto";
  }
  std::string adapter;
  if (std::error_code unreadable; fs::exists(fs::path(start.model) / model::kAdapterConfigFile, unreadable)) {
    adapter = start.model;
    const model::AdapterBase base = model::AdapterBase::read(adapter);
    start.model = base.name;
    if (!base.revision.empty()) start.revision = base.revision;
  }

  recipe::Recipe recipe = recipe::read_recipe(std::nullopt, overrides, start);
  check_overrides(overrides);
  if (adapter.empty() && recipe.model != start.model) {
    throw InputError("model={} names the base of an adapter, but {} is not an adapter; leave it out", recipe.model,
                     model);
  }
  if (recipe.model != start.model && recipe.revision == start.revision) recipe.revision = "main";
  if (!adapter.empty() && (recipe.model.empty() || (recipe.model.starts_with('/') && !fs::exists(recipe.model)))) {
    throw InputError("the base model of {} is not at \"{}\"; say where it is with model=FOLDER", adapter, recipe.model);
  }
  recipe.lora = {.init = adapter};
  recipe.train.from_scratch = false;
  return recipe;
}

Score evaluate(recipe::Recipe recipe, bool with_predictions) {
  const ModelSettings settings(recipe);
  const data::ChatFormat format = load_format(settings.source, recipe);
  const data::Dataset samples = load_validation(recipe, format);
  settings.check_fits(samples);
  const EngineOptions options = EngineOptions::resolve(recipe.train, 1, samples.longest_sample(), /*training=*/false);
  const ModelFiles files = ModelFiles::open(settings, recipe, /*training=*/false);

  Score score;
  run_ranks(1, [&](comm::Group& group) {
    Engine engine(files, options, group);
    const step::Totals totals = engine.evaluate(samples);
    score = {totals.loss, totals.trained_tokens};
    if (!with_predictions) return;
    score.predictions = eval::predict_answers(samples, completion_text(format, settings, recipe),
                                              files.architecture.config, engine.decoder, *engine.kernels);
  });
  return score;
}

void generate_text(recipe::Recipe recipe, const Prompt& prompt, const std::function<void(std::string_view)>& print) {
  const ModelSettings settings(recipe);
  const data::ChatFormat format = load_format(settings.source, recipe);
  const generate::CompletionText text = completion_text(format, settings, recipe);
  const generate::Request request{prompt.raw ? format.raw_prompt(prompt.text) : format.prompt(prompt.text),
                                  prompt.max_tokens};
  if (request.prompt.empty())
    throw InputError("--prompt is empty, and this model starts from no token; write some text");
  if (const int32_t id = std::ranges::max(request.prompt); id >= settings.config.vocabulary) {
    throw InputError(
        "--prompt has the token id {}, outside the model's vocabulary of {}; use the tokenizer that belongs to it", id,
        format_count(settings.config.vocabulary));
  }
  const EngineOptions options = EngineOptions::resolve(recipe.train, 1, 1, /*training=*/false);
  const ModelFiles files = ModelFiles::open(settings, recipe, /*training=*/false);

  run_ranks(1, [&](comm::Group& group) {
    Engine engine(files, options, group);
    const std::span<const int32_t> context = prompt.raw ? request.prompt : std::span<const int32_t>();
    size_t printed = 0;
    const auto print_up_to = [&](std::string_view all, size_t end) {
      if (end > printed) print(all.substr(printed, end - printed));
      printed = std::max(printed, end);
    };
    const auto on_token = [&](size_t /*request*/, std::span<const int32_t> completion) {
      const generate::CompletionText::Decoded decoded = text.decode(completion, context);
      print_up_to(decoded.text, decoded.settled);
      return !decoded.stopped;
    };
    const generate::Tokens completion = generate::complete(files.architecture.config, engine.decoder, *engine.kernels,
                                                           {&request, 1}, text.stop_tokens(), on_token)
                                            .front();
    const std::string whole = text.decode(completion, context).text;
    print_up_to(whole, whole.size());
  });
}

}  // namespace shardtune::job
