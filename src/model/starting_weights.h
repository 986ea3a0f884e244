#pragma once

#include <optional>

#include "base/file.h"
#include "model/architecture.h"
#include "weights/tensor_files.h"

namespace shardtune::model {

// Where a model's parameters get their first values: a model folder and an adapter folder. In place of either that is
// not given, they are drawn as transformers or PEFT draws them.
class StartingWeights {
 public:
  // Opens the files and reads their headers. Unties `config` if the files hold a head that differs from the embedding,
  // as transformers does. Throws InputError.
  StartingWeights(const std::optional<fs::path>& model_folder, const std::optional<fs::path>& adapter_folder,
                  uint64_t seed, Config& config);

  // Checks that every parameter is there in its shape, and sets its stored type. Throws InputError.
  void bind(Architecture& model) const;

  bool is_in_files(const unit::Parameter& parameter) const {
    return (is_lora(parameter) ? adapter_ : base_).has_value();
  }

  // Fills `values`, a host vector in the parameter's stored type, from `first_element` of its tensor.
  void read(const unit::Parameter& parameter, int64_t first_element, const ops::Matrix& values) const;

 private:
  void draw(const unit::Parameter& parameter, int64_t first_element, std::span<float> values) const;
  const std::string& name_in_files(const unit::Parameter& parameter) const;

  std::optional<weights::TensorFiles> base_;
  std::optional<weights::TensorFiles> adapter_;
  std::string embedding_name_ = kEmbeddingName;
  uint64_t seed_;
  float deviation_;
};

}  // namespace shardtune::model
