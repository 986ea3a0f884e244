#pragma once

#include <map>
#include <optional>
#include <set>

#include "base/file.h"
#include "model/architecture.h"
#include "model/recent_tensors.h"
#include "model/stored_form.h"
#include "weights/tensor_files.h"

namespace shardtune::model {

// Where a model's parameters get their first values: a model folder and an adapter folder. What neither is to give is
// made as transformers or PEFT makes it.
class StartingWeights {
 public:
  // Opens the files and reads their headers. Unties `config` if the files hold a head that differs from the embedding,
  // as transformers does. Throws InputError.
  StartingWeights(const std::optional<fs::path>& model_folder, const std::optional<fs::path>& adapter_folder,
                  uint64_t seed, Config& config);

  // Checks that every parameter is there in its shape, and sets its stored type and its code, and which way round a
  // stack of experts lies. Throws InputError.
  void bind(Architecture& model);

  bool is_in_files(const unit::Parameter& parameter) const { return origins_.at(parameter.name).files != nullptr; }

  // How a whole model that is saved is to hold a parameter: as the base does.
  StoredForm form_in_result(const unit::Parameter& parameter) const;

  // The tensors of the base's other parts, such as a vision tower, and the files to read them from.
  const std::vector<weights::TensorInfo>& other_parts() const { return other_parts_; }
  bool is_quantised(const std::string& name) const { return base_->find_quantised(name) != nullptr; }
  void read_other_part(const std::string& name, int64_t first_byte, std::span<std::byte> bytes) const;

  // Fills `values`, a host vector in the parameter's stored type, from `first_element` of its tensor. If it is int32,
  // it gets the words of the parameter's code.
  void read(const unit::Parameter& parameter, int64_t first_element, const ops::Matrix& values) const;

  // One token's row of the base's head over the vocabulary.
  std::vector<float> head_row(int64_t id) const;

  // From now on, where the head's row of `id` is trained, it starts as that of `other`.
  void start_head_row_as(int64_t id, int64_t other) { head_row_sources_[id] = other; }

  // A file that has been written to since it was opened, and so can no longer be read from.
  std::optional<fs::path> overwritten() const;

 private:
  struct Origin {
    const weights::TensorFiles* files = nullptr;
    StoredForm form;
    const std::string& name() const { return form.names.front(); }
  };

  Origin find_origin(const unit::Parameter& parameter) const;
  Origin find_in_base(const std::string& name, const std::vector<int64_t>& shape = {}) const;
  void bind(const Architecture& model, unit::Parameter& parameter, Projection* projection);
  void find_other_parts(std::set<std::string> unused);
  void read_stored(const Origin& origin, int64_t first_element, const ops::Matrix& values) const;
  bool has_a_row_per_token(const unit::Parameter& parameter) const;
  bool is_head(const std::string& module) const;
  void read_own(const unit::Parameter& parameter, int64_t first_element, const ops::Matrix& values) const;
  void read_grown(const unit::Parameter& parameter, int64_t first_element, std::span<float> values) const;
  void read_token_rows(const unit::Parameter& parameter, int64_t first_element, std::span<float> values) const;
  void measure_rows(const unit::Parameter& magnitude, int64_t first_row, std::span<float> values) const;
  void draw(const unit::Parameter& parameter, int64_t first_element, std::span<float> values) const;

  std::shared_ptr<const weights::TensorFiles> base_;  // Either may be null.
  std::shared_ptr<const weights::TensorFiles> adapter_;
  std::string embedding_name_;
  bool embedding_is_stored_as_head_ = false;
  // The base's files lack it if they were saved from the model without its head, as GPT-2's were.
  std::string missing_prefix_;
  std::map<std::string, Module> modules_;  // Of the layers and the final norm, by the name of the weight.
  std::map<std::string, Origin> origins_;  // By parameter, once they are bound.
  std::vector<weights::TensorInfo> other_parts_;
  std::shared_ptr<RecentTensors> recent_ = std::make_shared<RecentTensors>();
  uint64_t seed_;
  Config config_;
  std::map<std::string, std::vector<float>> mean_rows_;     // Of the tensors that grow, which their new rows start as.
  std::map<std::string, std::vector<int64_t>> token_rows_;  // As the adapter has them.
  std::map<int64_t, int64_t> head_row_sources_;
};

}  // namespace shardtune::model
