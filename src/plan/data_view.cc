#include "plan/data_view.h"

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "data/audit/audit.h"
#include "data/preview.h"
#include "data/prompt.h"
#include "data/store/statistics.h"
#include "launch/launcher.h"
#include "plan/training_inputs.h"

namespace shardtune::planning {
namespace {

constexpr int64_t kSamplesReported = 5;

// Samples can be shown with a tokenizer alone, whatever is missing or unsupported about the rest of the model.
std::optional<ModelSettings> settings_if_trainable(const recipe::Recipe& recipe) {
  try {
    return ModelSettings(recipe);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

data::LoadedData load_for(recipe::Recipe recipe, const std::optional<ModelSettings>& settings) {
  if (settings) recipe.data.context = settings->config.max_positions;
  return data::load_data(recipe.data, load_format(fetch_model_settings(recipe), recipe), recipe.seed,
                         launch::threads_per_rank(1));
}

struct View {
  explicit View(const recipe::Recipe& recipe)
      : settings(settings_if_trainable(recipe)), loaded(load_for(recipe, settings)) {
    if (settings) {
      settings->check_fits(loaded.train);
      if (loaded.validation) settings->check_fits(*loaded.validation);
    }
    if (!loaded.validation) return;
    shared = data::count_shared(loaded);
    log::info("shared: {} of {} also among the training samples", format_count(shared),
              counted(loaded.validation->size(), "validation sample"));
  }

  std::optional<ModelSettings> settings;
  data::LoadedData loaded;
  int64_t shared = 0;
};

Json sizes_of(const data::Dataset& set) {
  Json lengths = Json::array();
  for (const data::LengthRange& range : data::length_ranges(set))
    lengths.push_back({{"from", range.from}, {"to", range.to}, {"count", range.count}});
  return {{"samples", set.size()},
          {"tokens", set.tokens()},
          {"trained_tokens", set.trained_tokens()},
          {"longest", set.longest_sequence()},
          {"lengths", lengths}};
}

Json problems_in(const View& view) {
  Json problems = Json::array();
  const auto add = [&](const char* kind, int64_t count, std::string_view noun, const std::string& text) {
    if (count > 0) problems.push_back({{"kind", kind}, {"count", count}, {"text", counted(count, noun) + " " + text}});
  };
  const std::string limit =
      fmt::format("data.max_length, {} tokens", format_count(view.loaded.resolved.length_limit()));
  const auto add_rows = [&](const data::RowCounts& rows, std::string_view noun) {
    add("cut", rows.cut, noun, "cut to " + limit);
    add("answer_cut_off", rows.answer_cut_off, noun, "skipped, with nothing left to train within " + limit);
    add("empty_answer", rows.empty_answer, noun, "skipped, with an empty answer or text");
    add("no_label", rows.no_label, noun, "skipped, with no label");
    add("nothing_to_train", rows.nothing_to_train, noun, "skipped, with nothing to train");
    add("empty_prompt", rows.empty_prompt, noun, "kept, with an empty prompt");
    add("bad_answer", rows.bad_answer, noun, "skipped, with an answer that is labelled as bad");
    add("equal_sides", rows.equal_sides, noun, "skipped, with two answers that are the same within " + limit);
    add("no_prompt", rows.no_prompt, noun, "skipped, with no prompt");
    add("long_prompt", rows.long_prompt, noun,
        fmt::format("skipped, with a prompt of over {} tokens", format_count(view.loaded.resolved.prompt_limit())));
  };
  add_rows(view.loaded.train.row_counts(), "row");
  if (view.loaded.validation && view.loaded.resolved.has_validation_files())
    add_rows(view.loaded.validation->row_counts(), "validation row");
  add("shared", view.shared, "validation sample",
      "also among the training samples, which flatters the validation loss");
  return problems;
}

Json findings_in(const View& view) {
  Json findings = Json::array();
  for (const data::Finding& finding : data::audit(view.loaded)) {
    Json examples = Json::array();
    for (const data::Finding::Example& example : finding.examples) {
      Json versions = Json::array();
      for (const data::Finding::Version& one : example.versions)
        versions.push_back({{"answer", one.answer}, {"note", one.note}, {"count", one.count}, {"places", one.places}});
      examples.push_back({{"prompt", example.prompt}, {"versions", versions}});
    }
    findings.push_back({{"kind", finding.kind},
                        {"count", finding.count},
                        {"text", finding.text},
                        {"advice", finding.advice},
                        {"examples", examples}});
  }
  return findings;
}

Json choices_in(recipe::Recipe recipe, const data::DataOptions& resolved) {
  recipe.data = resolved;
  Json chosen = Json::object();
  for (const recipe::KeyValue& entry : recipe::key_values(recipe)) {
    for (const char* name : {"data.format", "data.prompt", "data.answer", "data.rejected", "data.label"}) {
      if (entry.key == name && entry.value != "auto") chosen[name] = entry.value;
    }
  }
  return chosen;
}

Json sample_at(const View& view, int64_t index, int64_t which) {
  const data::Dataset& set = view.loaded.train;
  const data::Sample sample = set.sequence(index, which);
  Json parts = Json::array();
  for (const data::TextPart& part : data::text_parts(sample, view.loaded.format))
    parts.push_back({{"text", part.text}, {"trained", part.is_trained}});
  Json label = set.is_labelled() ? Json(data::label_text(set, index)) : Json();
  if (set.task() == data::Task::kUnpaired) label = set.targets(index).front() > 0 ? "desirable" : "undesirable";
  return {{"index", index},
          {"side", set.task() == data::Task::kPreference ? Json(which == 0 ? "chosen" : "rejected") : Json()},
          {"label", label},
          {"expected", set.task() == data::Task::kPrompts ? Json(set.prompt(index).expected) : Json()},
          {"tokens", sample.size()},
          {"trained_tokens", sample.trained_tokens()},
          {"parts", parts}};
}

}  // namespace

void show_data(const recipe::Recipe& recipe, bool as_json) {
  require_training_data(recipe);
  const View view(recipe);
  if (as_json) return data::print_samples_as_json(view.loaded.train, stdout);
  data::print_preview(view.loaded.train, view.loaded.format, data::findings_as_text(data::audit(view.loaded)), stdout);
}

std::string report_data(const recipe::Recipe& recipe, int64_t first_sample) {
  require_training_data(recipe);
  const View view(recipe);
  const data::Dataset& set = view.loaded.train;
  Json samples = Json::array();
  for (int64_t index = first_sample; index < std::min(first_sample + kSamplesReported, set.size()); ++index) {
    for (int64_t which = 0; which < set.sequences_per_sample(); ++which)
      samples.push_back(sample_at(view, index, which));
  }
  const Json report = {{"train", sizes_of(set)},
                       {"validation", view.loaded.validation ? sizes_of(*view.loaded.validation) : Json()},
                       {"chosen", choices_in(recipe, view.loaded.resolved)},
                       {"problems", problems_in(view)},
                       {"findings", first_sample == 0 ? findings_in(view) : Json()},
                       {"samples", samples}};
  return report.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace shardtune::planning
