#include "model/starting_weights.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/quantity.h"
#include "base/random.h"

namespace shardtune::model {
namespace {

bool is_lora_a(const unit::Parameter& parameter) { return parameter.name.ends_with(".lora_A.weight"); }

}  // namespace

StartingWeights::StartingWeights(const std::optional<fs::path>& model_folder,
                                 const std::optional<fs::path>& adapter_folder, uint64_t seed, Config& config)
    : seed_(seed), deviation_(static_cast<float>(config.initializer_range)) {
  if (model_folder) base_ = weights::TensorFiles::open_model(*model_folder);
  if (adapter_folder) adapter_ = weights::TensorFiles::open_file(*adapter_folder / kAdapterWeightsFile);
  if (!config.tied || !base_ || base_->find(kHeadName) == nullptr) return;
  if (base_->find(kEmbeddingName) == nullptr) {
    embedding_name_ = kHeadName;
  } else if (!base_->same_contents(kEmbeddingName, kHeadName)) {
    log::warn("config.json ties the head to the embedding, but the files hold two different tensors; they stay apart");
    config.tied = false;
  }
}

void StartingWeights::bind(Architecture& model) const {
  std::vector<std::string> unused = base_ ? base_->names() : std::vector<std::string>();
  for (unit::Unit& unit : model.units) {
    for (unit::Parameter& parameter : unit.parameters) {
      if (!is_in_files(parameter)) {
        parameter.stored = ops::DType::kF32;
      } else if (is_lora(parameter) && adapter_) {
        parameter.stored = adapter_->require(parameter.name, parameter.shape, "the adapter's rank on this model");
      } else if (base_) {
        parameter.stored = base_->require(name_in_files(parameter), parameter.shape, "config.json");
        std::erase(unused, name_in_files(parameter));
      }
    }
  }
  // Old checkpoints store RoPE's frequencies, and some a second copy of a tied weight.
  std::erase_if(unused, [](const std::string& name) { return name.ends_with(".inv_freq") || name == kHeadName; });
  if (!unused.empty()) {
    log::warn("the weights have {} that config.json does not call for, such as {}; they are left out",
              counted(std::ssize(unused), "tensor"), unused.front());
  }
}

void StartingWeights::read(const unit::Parameter& parameter, int64_t first_element, const ops::Matrix& values) const {
  const std::optional<weights::TensorFiles>& files = is_lora(parameter) ? adapter_ : base_;
  if (files) {
    files->read(name_in_files(parameter), first_element, values);
  } else {
    draw(parameter, first_element, {values.row<float>(0), static_cast<size_t>(values.cols)});
  }
}

void StartingWeights::draw(const unit::Parameter& parameter, int64_t first_element, std::span<float> values) const {
  const RandomStream random = RandomStream(seed_).at("initial weights").at(parameter.name);
  if (is_lora_a(parameter)) {
    const float bound = 1 / std::sqrt(static_cast<float>(parameter.cols()));
    for (uint64_t element = first_element; float& value : values) value = (2 * random.uniform(element++) - 1) * bound;
  } else if (is_lora(parameter) || parameter.name.ends_with(".bias")) {
    // With B at zero, a new adapter changes nothing.
    std::ranges::fill(values, 0.0F);
  } else if (parameter.shape.size() == 1) {
    std::ranges::fill(values, 1.0F);
  } else {
    for (uint64_t element = first_element; float& value : values) value = deviation_ * random.normal(element++);
  }
}

const std::string& StartingWeights::name_in_files(const unit::Parameter& parameter) const {
  return parameter.name == kEmbeddingName ? embedding_name_ : parameter.name;
}

}  // namespace shardtune::model
