#pragma once

#include <memory>
#include <optional>

#include "ops/divergence.h"
#include "plan/model_files.h"

namespace shardtune::planning {

// A frozen model that an objective runs beside the one that is trained: a teacher, or as the reference, the trained
// model as it starts. It is no part of a checkpoint or a result.
struct SecondModel {
  // The one that the recipe's objective needs, or null, going by the settings alone. `trained` is the first model, made
  // from `settings`. Throws InputError.
  static std::shared_ptr<SecondModel> describe(const recipe::Recipe& recipe, const ModelSettings& settings,
                                               const model::Architecture& trained);

  bool is_teacher() const { return loss.has_value(); }

  // Throws InputError unless a teacher's ids mean what its student's do.
  void check_shares_tokens(const ModelSettings& student, const data::ChatFormat& format) const;

  // Likewise, unless it can read the student's samples, and all that the student may add to them.
  void check_fits(const data::Dataset& samples, const ModelSettings& student,
                  const objective::ObjectiveOptions& objective) const;

  // Fetches the weights, and checks them against the settings.
  void open_weights();

  // As in StartingWeights, once they are open.
  void read(const unit::Parameter& parameter, int64_t first_element, const ops::Matrix& values) const;

  std::optional<ops::Divergence> loss;  // By which a teacher is learnt from.
  recipe::Recipe recipe;                // Names it as `model` and lora.init.
  ModelSettings settings;
  int64_t block_rows = 0;
  model::Architecture architecture;
  std::optional<model::StartingWeights> weights;
};

// A file of either model's weights that has been written to since it was opened. `second` may be null.
std::optional<fs::path> overwritten_file(const ModelFiles& first, const SecondModel* second);

}  // namespace shardtune::planning
