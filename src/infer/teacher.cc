#include "infer/teacher.h"

#include "run/model_digest.h"
#include "run/starting_point.h"

namespace shardtune::infer {

std::shared_ptr<const planning::SecondModel> open_teacher(const recipe::Recipe& recipe,
                                                          const planning::ModelSettings& student,
                                                          const data::ChatFormat& format, const data::Dataset& set) {
  std::shared_ptr<planning::SecondModel> teacher;
  try {
    teacher = planning::SecondModel::describe(run::with_lasting_teacher(recipe), student, student.describe());
  } catch (const InputError& error) {
    throw InputError("{}; objective.name=cross_entropy scores without a teacher", error.what());
  }
  teacher->check_shares_tokens(student, format);
  teacher->check_fits(set, student, recipe.objective);
  teacher->open_weights();
  const planning::ModelSettings& own = teacher->settings;
  if (own.adapter_folder) run::check_adapter_base(*own.adapter_folder, own.source.folder(), own.source.name());
  return teacher;
}

}  // namespace shardtune::infer
