#pragma once

#include <optional>
#include <string>

#include "export/adapter_tensors.h"
#include "export/tensor_plan.h"

namespace shardtune::exporting {

// The embedding and the output head, which an adapter may resize, and which may be one tensor.
//
// Training keeps an adapter on one of a tied pair apart from the other. Adding it to the shared tensor, as PEFT's merge
// does, would change both and give a model that was never trained. So the pair stays tied only if both end up alike.
class VocabularyTensors {
 public:
  // If the base stores a tied pair once, lists it in `base` under both names.
  VocabularyTensors(const Json& config, Source& base);

  bool has_a_row_per_token(const std::string& name) const;

  // Gives each of a tied pair what the adapter stored under the other's name for both.
  void share(ChangesByTensor& changes, const PeftConfig& adapter) const;

  // Drops the second name of a pair that is still alike, and makes `config` tell the vocabulary's size and the tie.
  // Returns the number of rows if that has changed.
  std::optional<int64_t> settle(std::map<std::string, TensorPlan>& plans, Json& config) const;

 private:
  std::string embedding_;
  std::string head_;
  std::string per_layer_;
  std::string added_;                    // Whichever of the two the base's files lack.
  std::map<std::string, int64_t> rows_;  // In the base, of each tensor with a row per token.
  bool tied_ = false;
  bool may_untie_ = true;
};

}  // namespace shardtune::exporting
