#include "run/predecessor.h"

#include "base/json.h"
#include "recipe/foreign/stored_warmup.h"
#include "recipe/schema.h"

namespace shardtune::run {
namespace {

bool names_a_folder(const std::string& resume) { return resume != "auto" && resume != "none"; }

template <typename Read>
auto reading_named_checkpoint(const fs::path& named, const Read& read) {
  if (!fs::exists(named))
    throw InputError("checkpoint.resume: {} does not exist; name a folder step-N, or use auto", named.string());
  const checkpoint::Directory inside =
      RunFolder::holds_run(named) ? RunFolder::checkpoints_of(named) : checkpoint::Directory(named);
  if (const std::vector<int64_t> steps = inside.steps(); !steps.empty()) {
    throw InputError("checkpoint.resume: {} holds several checkpoints; name one, such as {}", named.string(),
                     inside.folder_of(steps.back()).string());
  }
  try {
    return read();
  } catch (const checkpoint::Unusable& error) {
    throw InputError("checkpoint.resume: {} is unusable ({}); name another folder step-N, or use auto", named.string(),
                     error.what());
  }
}

}  // namespace

Predecessor Predecessor::of(const fs::path& checkpoint_folder, const checkpoint::Manifest& manifest) {
  return {"the checkpoint " + checkpoint_folder.string(),
          Fingerprint::from_json(Json::parse(manifest.fingerprint), manifest.version, checkpoint_folder),
          /*is_checkpoint=*/true, manifest.step};
}

void Predecessor::check_continued_by(const planning::Training& training, const Fingerprint& now,
                                     const WeightsAtHand* weights, const RunFolder& folder) const {
  const bool same_classes = now.classes == fingerprint.classes;
  // A checkpoint within a round holds completions of the prompts as they were.
  const int64_t updates = training.objective.steps_per_round();
  const bool is_within_round = step % updates != 0;
  const bool takes_new = !is_within_round && training.checkpoint.new_samples && same_classes;
  const bool same_data = now.data == fingerprint.data || takes_new;
  const bool same_model =
      weights != nullptr ? fingerprint.started_from(*weights) : fingerprint.has("revision", training.revision);
  const bool same_teacher = weights != nullptr
                                ? now.teacher == fingerprint.teacher
                                : fingerprint.has("objective.teacher_revision", training.objective.teacher_revision);
  // Inputs may move, or be spelt another way, as long as their contents stay. The result's type is no part of the
  // state.
  std::vector<std::string_view> ignored;
  if (same_data) ignored.insert(ignored.end(), kDataPathKeys.begin(), kDataPathKeys.end());
  if (same_data) ignored.insert(ignored.end(), {"data.label", "data.prefix_space"});  // Other tools' recipes set them.
  if (same_model) ignored.insert(ignored.end(), kModelPathKeys.begin(), kModelPathKeys.end());
  if (same_teacher) ignored.insert(ignored.end(), kTeacherPathKeys.begin(), kTeacherPathKeys.end());
  if (is_checkpoint || weights == nullptr) ignored.emplace_back("train.save_dtype");

  std::vector<std::string_view> with_data = ignored;
  for (const recipe::Key& key : recipe::keys()) {
    if (key.section() == "data" && key.name != "data.added_tokens") with_data.push_back(key.name);
  }
  const recipe::Recipe later = planning::as_recipe(training);
  // Other samples may make fewer steps.
  const std::optional<std::string> beside_data =
      fingerprint.obstacle_to(later, std::max(training.length.steps, fingerprint.steps), with_data);
  std::optional<std::string> obstacle =
      takes_new ? beside_data : fingerprint.obstacle_to(later, training.length.steps, ignored);
  if (!obstacle && !same_data) {
    obstacle =
        "was trained on other samples: the contents of data.train, data.validation, the template or the tokenizer have "
        "changed, or this release reads them better";
  }
  if (!obstacle && !same_model)
    obstacle = "started from other weights: the contents of `model` or lora.init have changed";
  if (!obstacle && !same_teacher)
    obstacle = "learnt from another teacher: the contents of objective.teacher or its adapter have changed";
  if (!obstacle) return;
  const bool could_take_new = !same_data && !beside_data && same_classes;
  if (could_take_new && is_within_round) {
    throw InputError(
        "{} {}, and lies within a round of sampling; undo the change, or with checkpoint.new_samples=true give "
        "checkpoint.resume a checkpoint whose step is a multiple of objective.updates, {}",
        place, *obstacle, updates);
  }
  throw InputError("{} {}; undo the change, {}or {}{}", place, *obstacle,
                   could_take_new ? "go on with the new samples by checkpoint.new_samples=true, " : "",
                   folder.suggest_another(),
                   names_a_folder(training.checkpoint.resume) ? " without checkpoint.resume" : "");
}

std::string resume_in_effect(const recipe::Recipe& recipe, const RunFolder& folder,
                             const checkpoint::Directory& checkpoints) {
  const std::string& resume = recipe.checkpoint.resume;
  const std::optional<Fingerprint>& earlier = folder.earlier();
  const bool began_there = names_a_folder(resume) && earlier && earlier->has("checkpoint.resume", resume);
  return began_there && !checkpoints.steps().empty() ? "auto" : resume;
}

std::vector<Predecessor> find_predecessors(const std::string& resume, const RunFolder& folder) {
  std::vector<Predecessor> all;
  if (const auto& earlier = folder.earlier()) all.push_back({"the run in " + folder.path().string(), *earlier});
  if (names_a_folder(resume)) {
    all.push_back(
        Predecessor::of(resume, reading_named_checkpoint(resume, [&] { return checkpoint::Manifest::read(resume); })));
  }
  return all;
}

std::optional<checkpoint::Checkpoint> choose_checkpoint(const std::string& resume, checkpoint::Directory& checkpoints,
                                                        int threads, const checkpoint::Screening& screening) {
  if (resume == "none") return std::nullopt;
  if (resume == "auto") return checkpoints.newest_usable(threads, screening);
  return reading_named_checkpoint(resume, [&] { return checkpoint::Checkpoint::open(resume, threads); });
}

recipe::Recipe with_earlier_choices(recipe::Recipe recipe, const Fingerprint& earlier) {
  if (earlier.has("model", recipe.model) && recipe.revision == "main")
    recipe.revision = earlier.settings.at("revision");
  objective::ObjectiveOptions& objective = recipe.objective;
  if (earlier.has("objective.teacher", objective.teacher) && objective.teacher_revision == "main")
    objective.teacher_revision = earlier.settings.at("objective.teacher_revision");
  std::vector<std::string> keys = earlier.automatic;
  // It can name code to run, and a checkpoint may be a stranger's.
  std::erase(keys, "objective.reward");
  keys.insert(keys.end(), {"data.date", "data.line_breaks", "data.message_weights", "train.epochs", "train.precision",
                           "train.eval_every"});
  if (recipe.checkpoint.new_samples) {
    // Classes that are now known to be one keep their outputs.
    recipe.data.classes = earlier.classes;
    // New rows may have other columns and lengths.
    for (const char* key : {"data.system", "data.prompt", "data.label", "data.max_length"}) std::erase(keys, key);
  }
  return earlier.fill(recipe::foreign::with_stored_warmup(recipe, earlier.settings, earlier.steps), keys);
}

std::vector<std::string> automatic_keys(const recipe::Recipe& given, std::span<const Predecessor> predecessors) {
  std::vector<std::string> keys;
  for (const recipe::KeyValue& entry : recipe::key_values(given)) {
    const bool was_automatic =
        !predecessors.empty() && std::ranges::count(predecessors.front().fingerprint.automatic, entry.key) > 0;
    if (was_automatic || (entry.value == "auto" && std::ranges::count(kChosenOnceKeys, entry.key) > 0))
      keys.push_back(entry.key);
  }
  return keys;
}

}  // namespace shardtune::run
