#include "weights/tensor_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/json.h"

namespace shardtune::weights {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

std::set<std::string> indexed_files(const fs::path& index) {
  const Json weight_map = read_json_object(index).value("weight_map", Json());
  if (!weight_map.is_object() || !std::ranges::all_of(weight_map, &Json::is_string)) {
    throw InputError("{}: `weight_map` must map tensor names to file names; download the file again", index.string());
  }
  std::set<std::string> files;
  for (const Json& file : weight_map) files.insert(file.get<std::string>());
  return files;
}

}  // namespace

TensorFiles TensorFiles::open_model(const fs::path& folder) {
  if (fs::exists(folder / kSingleFile)) return open_file(folder / kSingleFile);
  if (!fs::exists(folder / kIndexFile)) {
    const bool pickled =
        fs::exists(folder / "pytorch_model.bin") || fs::exists(folder / "pytorch_model.bin.index.json");
    throw InputError("{} has neither {} nor {}; {}", folder.string(), kSingleFile, kIndexFile,
                     pickled ? "its weights are pickled, so load it in transformers and save it again"
                             : "download the model's weights into it");
  }
  TensorFiles result(folder / kIndexFile);
  for (const std::string& name : indexed_files(folder / kIndexFile)) {
    if (!fs::exists(folder / name)) {
      throw InputError("{} is missing, though {} lists it; download it", (folder / name).string(), kIndexFile);
    }
    result.add(SafetensorsFile::open(folder / name));
  }
  return result;
}

TensorFiles TensorFiles::open_file(const fs::path& file) {
  TensorFiles result(file);
  result.add(SafetensorsFile::open(file));
  return result;
}

TensorFiles TensorFiles::create_model(const fs::path& folder, const std::vector<TensorInfo>& tensors,
                                      int64_t file_bytes) {
  std::vector<std::vector<TensorInfo>> groups;
  int64_t room = 0;
  int64_t total_bytes = 0;
  int64_t total_elements = 0;
  for (const TensorInfo& tensor : tensors) {
    if (groups.empty() || tensor.bytes() > room) {
      groups.emplace_back();
      room = file_bytes;
    }
    groups.back().push_back(tensor);
    room -= tensor.bytes();
    total_bytes += tensor.bytes();
    total_elements += tensor.elements();
  }
  if (groups.size() <= 1) return create_file(folder / kSingleFile, tensors);

  TensorFiles result(folder / kIndexFile);
  Json index = {{"metadata", {{"total_parameters", total_elements}, {"total_size", total_bytes}}}};
  for (size_t i = 0; i < groups.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, groups.size());
    result.add(SafetensorsFile::create(folder / name, groups[i]));
    for (const TensorInfo& tensor : groups[i]) index["weight_map"][tensor.name] = name;
  }
  write_json_file(folder / kIndexFile, index);
  return result;
}

TensorFiles TensorFiles::create_file(const fs::path& file, const std::vector<TensorInfo>& tensors) {
  TensorFiles result(file);
  result.add(SafetensorsFile::create(file, tensors));
  return result;
}

std::vector<std::string> TensorFiles::names() const {
  std::vector<std::string> names;
  names.reserve(file_index_.size());
  for (const auto& [name, file] : file_index_) names.push_back(name);
  return names;
}

const TensorInfo* TensorFiles::find(const std::string& name) const {
  const auto found = file_index_.find(name);
  return found == file_index_.end() ? nullptr : &files_[found->second].entries().at(name).info;
}

ops::DType TensorFiles::require(const std::string& name, const std::vector<int64_t>& shape,
                                std::string_view wanted_by) const {
  const TensorInfo* info = find(name);
  if (info == nullptr) {
    throw InputError("{} has no tensor {}, which {} calls for; check that the files belong together", origin_.string(),
                     name, wanted_by);
  }
  const std::string path = files_[file_index_.at(name)].path();
  const std::optional<ops::DType> type = float_type(info->type);
  if (!type) throw InputError("{}: {} is stored as {}; use weights in F32, BF16 or F16", path, name, info->type);
  if (info->shape != shape) {
    throw InputError("{}: {} has the shape {}, but {} calls for {}; check that the files belong together", path, name,
                     info->shape, wanted_by, shape);
  }
  return *type;
}

void TensorFiles::read(const std::string& name, int64_t first_element, const ops::Matrix& values) const {
  file_of(name, values.type).read(name, first_element * bytes_of(values.type), values.bytes());
}

void TensorFiles::write(const std::string& name, int64_t first_element, const ops::Matrix& values) const {
  file_of(name, values.type).write(name, first_element * bytes_of(values.type), values.bytes());
}

bool TensorFiles::same_contents(const std::string& first, const std::string& second) const {
  const TensorInfo& info = *find(first);
  if (info.type != find(second)->type || info.shape != find(second)->shape) return false;
  constexpr int64_t kChunk = 1 << 20;
  std::vector<std::byte> left;
  std::vector<std::byte> right;
  for (int64_t offset = 0; offset < info.bytes() && left == right; offset += kChunk) {
    left.resize(std::min(kChunk, info.bytes() - offset));
    right.resize(left.size());
    files_[file_index_.at(first)].read(first, offset, left);
    files_[file_index_.at(second)].read(second, offset, right);
  }
  return left == right;
}

void TensorFiles::add(SafetensorsFile file) {
  for (const auto& [name, entry] : file.entries()) {
    const auto [earlier, added] = file_index_.emplace(name, files_.size());
    if (!added) {
      throw InputError("{} is in both {} and {}; check that the files belong together", name,
                       files_[earlier->second].path().string(), file.path().string());
    }
  }
  files_.push_back(std::move(file));
}

const SafetensorsFile& TensorFiles::file_of(const std::string& name, ops::DType type) const {
  const TensorInfo* info = find(name);
  expect(info != nullptr && info->type == type_name(type), "a tensor of this name and type");
  return files_[file_index_.at(name)];
}

}  // namespace shardtune::weights
