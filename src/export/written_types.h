#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "export/tensor_plan.h"
#include "model/settings_file.h"

// The float type in which each tensor of a model is written.
namespace shardtune::exporting {

// The types in which a run saves its model.
struct SavedTypes {
  // `stored` is the run's base or its result. Its towers and other parts keep their types, as does what the model
  // needs in fp32.
  static SavedTypes like(const Source& stored, ops::DType type);

  ops::DType usual = ops::DType::kF32;
  std::map<std::string, std::string> others;  // By tensor.
};

// Throws InputError for a quantised model, unless all of it decodes from FP8 or MXFP4.
void check_can_be_decoded(const model::Settings& config, const Source& model);

// Gives the tensors that `model` has in FP8 or MXFP4 the float type of its `config`, and drops `quantization_config`.
void settle_decoded_types(const Source& model, Json& config, std::vector<TensorPlan>& tensors);

// All floats, except those in fp32 that the model needs so.
void convert_types(const Source& model, const Json& config, ops::DType type, std::vector<TensorPlan>& tensors);
void convert_types(const SavedTypes& saved, std::vector<TensorPlan>& tensors);

}  // namespace shardtune::exporting
