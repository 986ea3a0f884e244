#include "plan/second_model.h"

#include <algorithm>

#include "base/coded_error.h"
#include "base/quantity.h"
#include "plan/objective_settings.h"

namespace shardtune::planning {
namespace {

// The errors of loading a model speak of `model`.
template <typename Work>
auto about_teacher(const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw CodedError(ErrorCode::of(error), "objective.teacher: {}", error.what());
  }
}

std::shared_ptr<SecondModel> make_second_model(std::optional<ops::Divergence> loss, const recipe::Recipe& recipe,
                                               const ModelSettings& settings, int64_t block_rows) {
  return std::make_shared<SecondModel>(
      SecondModel{loss,
                  recipe,
                  settings,
                  block_rows,
                  {settings.config, settings.adapter, /*training=*/false, block_rows, settings.tuning}});
}

std::shared_ptr<SecondModel> describe_teacher(const objective::ObjectiveOptions& objective,
                                              const model::Architecture& student) {
  recipe::Recipe recipe{.model = objective.teacher, .revision = objective.teacher_revision};
  recipe.lora.init = objective.teacher_adapter;
  const ModelSettings settings(recipe);
  if (settings.config.head.outputs > 0) {
    throw InputError("{} has a head for labels, and none that writes text; name a language model",
                     recipe.lora.init.empty() ? recipe.model : recipe.lora.init);
  }
  // The two heads are swept side by side, so blocks that line up are each fetched once.
  const int64_t block_rows =
      round_up(std::ranges::max(student.head, {}, &model::VocabularyBlock::ids).ids, ops::kBlockElements);
  const ops::Divergence loss{.beta = static_cast<float>(objective.resolved_beta()),
                             .temperature = static_cast<float>(objective.temperature),
                             .teacher_weight = static_cast<float>(objective.teacher_share())};
  return make_second_model(loss, recipe, settings, block_rows);
}

std::string token_or_none(const std::optional<std::string>& token) {
  return token ? fmt::format("\"{}\"", *token) : "no token";
}

}  // namespace

std::shared_ptr<SecondModel> SecondModel::describe(const recipe::Recipe& recipe, const ModelSettings& settings,
                                                   const model::Architecture& trained) {
  const objective::ObjectiveOptions& objective = recipe.objective;
  if (objective.name == objective::Loss::kDistill)
    return about_teacher([&] { return describe_teacher(objective, trained); });
  if (!objective.needs_second_reference() || refers_to_base(objective, trained)) return nullptr;
  return make_second_model(std::nullopt, recipe, settings, /*block_rows=*/0);
}

void SecondModel::check_shares_tokens(const ModelSettings& student, const data::ChatFormat& format) const {
  const std::string& name = settings.source.name();
  const std::optional<text::Tokenizer> own = about_teacher([&] { return find_tokenizer(settings.source, recipe); });
  if (!own || !format.has_tokenizer()) {
    if (settings.config.vocabulary == student.config.vocabulary) return;
    throw InputError(
        "objective.teacher: {} has a vocabulary of {} and the student one of {}, and without both tokenizers there is "
        "no telling whether the rest is padding; put a tokenizer.json in each folder",
        name, format_count(settings.config.vocabulary), format_count(student.config.vocabulary));
  }
  const text::Tokenizer& of_teacher = *own;
  const text::Tokenizer& of_student = format.tokenizer();
  for (text::TokenId id = 0; id < std::max(of_teacher.size(), of_student.size()); ++id) {
    if (of_teacher.token_text(id) == of_student.token_text(id)) continue;
    throw InputError(
        "objective.teacher: {} has another tokenizer than the student: the id {} is {} there, and {} in the student's; "
        "choose a teacher with the same tokens, or train on text that this one generates",
        name, id, token_or_none(of_teacher.token_text(id)), token_or_none(of_student.token_text(id)));
  }
}

void SecondModel::check_fits(const data::Dataset& samples, const ModelSettings& student,
                             const objective::ObjectiveOptions& objective) const {
  about_teacher([&] { settings.check_fits(samples); });
  const int64_t limit = settings.config.position_limit();
  const int64_t longest = std::min(samples.longest_sequence() + objective.max_tokens, student.config.max_positions);
  if (!objective.samples() || limit == 0 || longest <= limit) return;
  throw InputError(
      "objective.teacher: a prompt and its completion may have {} tokens, but {} has learnt positions for only {}; "
      "lower objective.max_tokens or data.max_length",
      format_count(longest), settings.source.name(), format_count(limit));
}

void SecondModel::open_weights() {
  const auto open = [&] { return ModelFiles::open(settings, recipe, /*training=*/false, block_rows); };
  ModelFiles files = is_teacher() ? about_teacher(open) : open();
  architecture = std::move(files.architecture);
  weights = std::move(files.weights);
}

void SecondModel::read(const unit::Parameter& parameter, int64_t first_element, const ops::Matrix& values) const {
  if (!weights) report_bug("a second model whose weights are open", std::source_location::current());
  weights->read(parameter, first_element, values);
}

std::optional<fs::path> overwritten_file(const ModelFiles& first, const SecondModel* second) {
  if (std::optional<fs::path> file = first.weights.overwritten()) return file;
  return second != nullptr && second->weights ? second->weights->overwritten() : std::nullopt;
}

}  // namespace shardtune::planning
