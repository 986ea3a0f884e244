#include "infer/labeller.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/log.h"
#include "objective/objective.h"
#include "plan/objective_settings.h"

namespace shardtune::infer {
namespace {

// With the digits of the float that the model gave, and not those that widening adds.
Json as_float(double value) { return Json::parse(fmt::format("{}", static_cast<float>(value))).get<double>(); }

Json label_of(std::span<const double> outputs, const planning::Task& task) {
  if (!std::ranges::all_of(outputs, [](double output) { return std::isfinite(output); }))
    throw RunError("the model's output is not finite; check its weights for NaN or infinity");
  Json label = {{"answer", Json::array()}};
  if (task.objective.name == objective::Loss::kRegression) {
    for (const double output : outputs) label["answer"].push_back(as_float(output));
    return outputs.size() == 1 ? Json{{"answer", as_float(outputs.front())}} : label;
  }
  const std::vector<std::string>& classes = task.data.classes;
  const bool is_multi_label = task.objective.is_multi_label;
  if (!is_multi_label) label["answer"] = classes[std::ranges::max_element(outputs) - outputs.begin()];
  const double normaliser = objective::log_sum_exp(outputs);
  for (size_t k = 0; k < outputs.size(); ++k) {
    if (is_multi_label && outputs[k] > 0) label["answer"].push_back(classes[k]);
    label["probabilities"][classes[k]] =
        is_multi_label ? 1 / (1 + std::exp(-outputs[k])) : std::exp(outputs[k] - normaliser);
  }
  return label;
}

}  // namespace

void with_labeller(const ModelInUse& model, const planning::ModelSettings& settings, int64_t longest,
                   const std::function<void(const Labeller&)>& work) {
  const planning::Task asked = planning::task_for(model.recipe, settings);
  const planning::Task task = planning::with_head(asked, asked.data.classes);
  const int64_t outputs = task.tuning.head_outputs;
  const auto with_engine = [&](planning::Engine& engine, comm::Group& /*group*/) {
    work([&](std::span<const std::span<const int32_t>> texts) {
      std::vector<unit::Sample> samples;
      for (std::span<const int32_t> text : texts) {
        while (text.size() > 1 && text.back() == task.data.padding_id) text = text.first(text.size() - 1);
        samples.push_back({{.ids = text}});
      }
      const std::vector<double> scores = engine.stepper.score(samples);  // [texts, outputs]
      std::vector<Json> labels;
      labels.reserve(texts.size());
      for (size_t i = 0; i < texts.size(); ++i)
        labels.push_back(label_of(std::span(scores).subspan(i * outputs, outputs), task));
      return labels;
    });
  };
  InferenceModel(settings, model)
      .run(inference_options(model.recipe, longest), with_engine, objective::make_objective(task.objective, outputs));
}

std::string label_as_text(const Json& label) {
  std::vector<std::string> words;
  // A lone class or number iterates as a list of one.
  for (const Json& one : label.at("answer"))
    words.push_back(one.is_string() ? one.get<std::string>() : fmt::format("{}", one.get<float>()));
  return fmt::format("{}", fmt::join(words, ", "));
}

bool was_trained_on_chats(const ModelInUse& model) {
  return model.recipe.data.format == data::Format::kMessages || model.recipe.data.format == data::Format::kShareGpt;
}

void warn_of_flags_for_text(const ModelInUse& model, Decoding decoding) {
  if (was_trained_on_chats(model)) decoding.system.reset();
  if (decoding != Decoding()) log::warn("a head writes no text, so the flags for that have no effect");
}

}  // namespace shardtune::infer
