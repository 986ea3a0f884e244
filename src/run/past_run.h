#pragma once

#include <memory>
#include <optional>
#include <string>

#include "checkpoint/directory.h"
#include "checkpoint/saved_state.h"
#include "export/stored_tensor.h"
#include "hub/hub.h"
#include "objective/options.h"
#include "run/fingerprint.h"
#include "run/start_folder.h"

namespace shardtune::run {

// A checkpoint's master weights, in a result's units. Cheap to copy.
class TrainedWeights {
 public:
  TrainedWeights(const fs::path& checkpoint, const objective::ObjectiveOptions& objective);

  bool holds(const std::string& tensor) const;
  void read(const std::string& tensor, int64_t first_element, std::span<float> values) const;
  exporting::StoredTensor tensor(const std::string& name, const std::vector<int64_t>& shape) const;

 private:
  std::shared_ptr<const checkpoint::SavedState> state_;
  objective::ObjectiveOptions objective_;
};

// A run as its folder or one of its checkpoints records it, for exporting what it learnt.
class PastRun {
 public:
  static bool is_at(const fs::path& path);

  // Takes a checkpoint, a finished run's result, or an unfinished run's best checkpoint, or else its newest. Throws
  // InputError.
  explicit PastRun(const fs::path& path);

  const recipe::Recipe& recipe() const { return recipe_; }  // Only its model, adapter and format.
  recipe::Recipe recipe_on(const fs::path& base) const;
  recipe::Recipe written_recipe() const;  // The recipe.yaml beside its result.
  // Makes the data and the teacher that the run recorded findable from here, if it was begun in another folder.
  void locate_inputs(recipe::Recipe& recipe) const;
  bool trained_adapter() const { return recipe_.trains_adapter(); }
  bool base_is_on_hub() const;
  const std::optional<fs::path>& result() const { return result_; }  // Empty if a checkpoint stands for the run.
  fs::path checkpoint_folder() const { return checkpoint_ ? checkpoint_->folder : fs::path(); }
  const Fingerprint& fingerprint() const { return fingerprint_; }
  int64_t step() const { return step_; }
  std::string summary() const;

  // Throws InputError unless the model in `base` is the one that the run started from.
  void check_base(const fs::path& base) const;

  // Whether lora.init, if it had one, is still what it was.
  bool has_its_first_adapter() const;

  // A result that is a whole model, with its weights as they were before rounding if its checkpoint is still there.
  exporting::Source open_result() const;

  // The checkpoint as the model or adapter that the run would have saved at that step, with its weights in fp32.
  exporting::Source open_checkpoint(const hub::ModelSource& base) const;

 private:
  bool started_from(const fs::path& base) const;

  std::optional<fs::path> result_;
  int64_t step_ = 0;  // Of the result or the checkpoint. 0 if that is not known.
  std::optional<checkpoint::Checkpoint> checkpoint_;
  Fingerprint fingerprint_;
  StartFolders starts_;
  recipe::Recipe recipe_;
};

}  // namespace shardtune::run
