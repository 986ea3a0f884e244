#include "job/inference.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/log.h"
#include "base/quantity.h"
#include "base/spelling.h"
#include "data/load.h"
#include "generate/generator.h"
#include "job/device.h"
#include "job/engine.h"
#include "job/launcher.h"
#include "job/run_folder.h"

namespace shardtune::job {
namespace {

void check_overrides(std::span<const std::string> overrides, Use use) {
  std::vector<std::string_view> heeded = {"model=",
                                          "revision=",
                                          "device=",
                                          "data.template=",
                                          "train.precision=",
                                          "train.kernels=",
                                          "train.micro_batch_tokens=",
                                          "parallel.offload="};
  if (use == Use::kScore) heeded.insert(heeded.end(), {"data.", "seed="});
  for (const std::string& given : overrides) {
    if (std::ranges::any_of(heeded, [&](std::string_view start) { return given.starts_with(start); })) continue;
    log::warn("{} has no effect on {}", given, use == Use::kScore ? "eval" : "generate");
  }
}

data::Dataset load_validation(const ModelInUse& model, const data::ChatFormat& format) {
  const int threads = threads_per_rank(1);
  const data::DataOptions& options = model.recipe.data;
  if (!options.validation.empty()) {
    try {
      return data::load_file(options.validation, options, format, threads);
    } catch (const InputError&) {
      // Another file need not have the columns that the run found in its own.
      if (!model.without_run_columns) throw;
      return data::load_file(options.validation, *model.without_run_columns, format, threads);
    }
  }
  if (options.validation_fraction > 0 && !options.train.empty()) {
    data::LoadedData split = data::load_data(options, format, model.recipe.seed, threads);
    if (!model.run_data_digest.empty() && digest(split) != model.run_data_digest) {
      throw InputError(
          "these are not the samples that the run held out: {} or the settings have changed; name a file, as in "
          "data.validation=test.csv",
          options.train);
    }
    if (split.validation) return std::move(*split.validation);
  }
  throw InputError("there is nothing to score; add a file, as in data.validation=test.csv");
}

// `longest_sample` is the most tokens that must run at once.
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

generate::CompletionText completion_text(const data::ChatFormat& format, const ModelSettings& settings,
                                         const recipe::Recipe& recipe) {
  return {format, folder_with("generation_config.json", settings.source, recipe)};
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
  if (RunFolder::holds_run(model)) {
    const RunFolder run(model);
    const std::optional<fs::path> result = run.result();
    const std::optional<Fingerprint>& earlier = run.earlier();
    if (!result || !earlier) {
      throw InputError("the run in {} has not finished, and so has no model or adapter; train it to its end", model);
    }
    if (!run.is_finished()) log::warn("the run in {} has gone on since it saved {}", model, result->string());
    const recipe::Recipe trained = recipe::read_recipe(run.path() / RunFolder::kRecipeFile, {});
    start = {.model = *result, .seed = trained.seed, .data = trained.data};
    // The result carries the template, wherever its file has gone since.
    start.data.chat_template = "auto";
    found.run_data_digest = earlier->data;
    recipe::Recipe bare{.data = {.max_length = trained.data.max_length}};
    for (const std::string& given : overrides) {
      if (given.starts_with("data.")) recipe::assign(bare, given);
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
  recipe.lora = {.init = adapter};
  recipe.train.from_scratch = false;
  found.recipe = recipe;
  return found;
}

Score evaluate(const ModelInUse& model, bool with_predictions) {
  const recipe::Recipe& recipe = model.recipe;
  const ModelSettings settings(recipe);
  const data::ChatFormat format = load_format(settings.source, recipe);
  const data::Dataset samples = load_validation(model, format);
  if (with_predictions) format.tokenizer();  // Throws now, and not after the loss, if there is none.
  settings.check_fits(samples);
  const EngineOptions options = inference_options(recipe, samples.longest_sample());
  const ModelFiles files = ModelFiles::open(settings, recipe, /*training=*/false);

  Score score;
  run_ranks({}, [&](comm::Group& group) {
    Engine engine(files.architecture, options, group);
    engine.load(files.weights);
    const step::Totals totals = engine.evaluate(samples);
    score = {totals.loss, totals.trained_tokens};
    if (!with_predictions) return;
    score.predictions = eval::predict_answers(samples, completion_text(format, settings, recipe),
                                              files.architecture.config, engine.decoder, *engine.kernels);
  });
  return score;
}

bool generate_text(const recipe::Recipe& recipe, const Prompt& prompt,
                   const std::function<void(std::string_view)>& print) {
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
  if (std::ssize(request.prompt) > settings.config.max_positions) {
    log::warn("the prompt has {} tokens, more than the {} that the model was made for",
              format_count(std::ssize(request.prompt)), format_count(settings.config.max_positions));
  }
  bool ended = false;
  const EngineOptions options = inference_options(recipe, 1);
  const ModelFiles files = ModelFiles::open(settings, recipe, /*training=*/false);

  run_ranks({}, [&](comm::Group& group) {
    Engine engine(files.architecture, options, group);
    engine.load(files.weights);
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
    ended = std::ssize(completion) < prompt.max_tokens;
  });
  return ended;
}

}  // namespace shardtune::job
