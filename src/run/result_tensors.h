#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "export/stored_tensor.h"
#include "plan/model_files.h"

// The tensors of a result: a model's as its base's files have them, or an adapter's as PEFT does.
namespace shardtune::run {

// One for each tensor that is trained, and for each that a result holds besides: a model's frozen parameters, or those
// of an adapter itself.
std::vector<const unit::Parameter*> trained_in_result(const model::Architecture& model);
std::vector<const unit::Parameter*> frozen_in_result(const model::Architecture& model);

// Writes them into a folder that exists.
class ResultWriter {
 public:
  ResultWriter(const planning::ModelFiles& start, ops::DType type, const fs::path& folder);

  // The type that was asked for, unless the model needs the tensor in fp32 and had it so.
  ops::DType type_of(const std::string& parameter) const { return tensors_.at(parameter).type; }

  const model::StoredForm& form_of(const std::string& parameter) const { return tensors_.at(parameter).form; }

  // `values` is a host vector of that type. Every element must be written once.
  void write(const std::string& parameter, int64_t first_element, const ops::Matrix& values);

  // From the base's files, as they are there. Those that are quantised are decoded.
  void copy_other_parts(ops::Kernels& kernels) const;

 private:
  struct Tensor {
    model::StoredForm form;
    ops::DType type;
    std::string second_name;
    // One whose experts come last is gathered here until it is whole.
    std::vector<std::byte> pending;
    int64_t written = 0;
  };

  const planning::ModelFiles& start_;
  std::map<std::string, Tensor> tensors_;
  std::vector<weights::TensorInfo> other_parts_;  // As written.
  std::unique_ptr<weights::TensorFiles> files_;
};

// Puts `tensor`, which is a whole parameter in fp32, among `tensors` as the pieces of `form`.
void add_in_form(const exporting::StoredTensor& tensor, const model::StoredForm& form,
                 exporting::StoredTensors& tensors);

// A result's tensors for a checkpoint. `trained` gives a trained one in fp32, by its parameter's name and shape.
using TrainedTensor = std::function<exporting::StoredTensor(const unit::Parameter&)>;
exporting::StoredTensors result_tensors(planning::ModelFiles start, const TrainedTensor& trained);

}  // namespace shardtune::run
