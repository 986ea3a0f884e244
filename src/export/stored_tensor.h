#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "weights/safetensors.h"

namespace shardtune::exporting {

// A tensor on disk, wherever that is: in a model's files or spread over a checkpoint's.
struct StoredTensor {
  explicit operator bool() const { return static_cast<bool>(read); }

  // Any tensor is a matrix here, with its first dimension as the rows.
  int64_t rows() const { return info.shape.empty() ? 1 : info.shape.front(); }
  int64_t cols() const { return rows() == 0 ? 0 : info.elements() / rows(); }

  weights::TensorInfo info;
  std::function<void(int64_t first_byte, std::span<std::byte> bytes)> read;  // Safe to call from several threads.
  bool is_trained = false;  // In place, so that its change from the base is in its last bits.
  bool is_decoded = false;  // From FP8 or MXFP4, so that its F32 says nothing of the model's type.
};

using StoredTensors = std::map<std::string, StoredTensor>;

// `name`, or that without its first part if only so it is there. A model that was saved without its head has such
// names.
template <typename Tensors>
std::string name_as_stored(const Tensors& tensors, const std::string& name) {
  std::string bare = name.substr(name.find('.') + 1);
  return !tensors.contains(name) && tensors.contains(bare) ? bare : name;
}

// Of the same shape and values, in whatever float types.
bool same_values(const StoredTensor& first, const StoredTensor& second);

// For a tensor that an adapter changes, but which does not hold floats.
[[noreturn]] void refuse_type(const weights::TensorInfo& info);

// A model or an adapter to export.
struct Source {
  // Both throw InputError.
  static Source open_model(const fs::path& folder);
  static Source open_adapter(const fs::path& folder);

  fs::path folder;  // Has its config, and any tokenizer.
  StoredTensors tensors;
  std::string identity;                      // Changes whenever the tensors may have.
  std::string name;                          // For messages and the model card.
  bool on_hub = false;                       // Whether `name` is a Hub id.
  std::shared_ptr<const void> keeps_folder;  // If that is a temporary one.
};

}  // namespace shardtune::exporting
