#include "weights/model_index.h"

#include <algorithm>

#include "base/json.h"
#include "base/untrusted_json.h"
#include "weights/pickle.h"

namespace shardtune::weights {
namespace {

constexpr size_t kLongestPath = 255;

bool stays_inside(const std::string& name) {
  const fs::path path = name;
  return !name.empty() && name.size() <= kLongestPath && path.is_relative() && std::ranges::count(path, "..") == 0 &&
         std::ranges::none_of(name, [](unsigned char c) { return c < ' '; });
}

}  // namespace

std::vector<ModelFile> cut_into_files(std::span<const TensorInfo> tensors, int64_t file_bytes) {
  std::vector<ModelFile> files(1);
  for (int64_t room = file_bytes; const TensorInfo& tensor : tensors) {
    if (tensor.bytes() > room && !files.back().tensors.empty()) {
      files.emplace_back();
      room = file_bytes;
    }
    files.back().tensors.push_back(tensor);
    room -= tensor.bytes();
  }
  for (size_t i = 0; i < files.size(); ++i) {
    files[i].name =
        files.size() == 1 ? kSingleFile : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, files.size());
  }
  return files;
}

std::string index_text(std::span<const ModelFile> files) {
  nlohmann::json index;
  int64_t bytes = 0;
  int64_t elements = 0;
  for (const ModelFile& file : files) {
    for (const TensorInfo& tensor : file.tensors) {
      index["weight_map"][tensor.name] = file.name;
      bytes += tensor.bytes();
      elements += tensor.elements();
    }
  }
  index["metadata"] = {{"total_parameters", elements}, {"total_size", bytes}};
  return index.dump(2) + "\n";
}

std::set<std::string> indexed_files(const fs::path& index) {
  const nlohmann::json table = read_large_table(index);
  const auto weight_map = table.find("weight_map");
  if (weight_map == table.end() || !weight_map->is_object() || weight_map->empty() ||
      !std::ranges::all_of(*weight_map, &nlohmann::json::is_string)) {
    throw InputError("{}: `weight_map` must map tensor names to file names; download the file again", index.string());
  }
  std::set<std::string> files;
  for (const nlohmann::json& file : *weight_map) {
    const auto& name = file.get_ref<const std::string&>();
    if (!stays_inside(name)) {
      throw InputError(
          "{} names {:.300?}, which is not a file inside the model's folder; use another copy of the model",
          index.string(), name);
    }
    if (has_pickle_extension(name)) refuse_pickle(index.parent_path() / name);
    files.insert(name);
  }
  return files;
}

bool is_model_file(std::string_view name) {
  return name == kSingleFile || name == kIndexFile ||
         (name.starts_with("model-") && name.ends_with(".safetensors") && name.find("-of-") != std::string_view::npos &&
          name.find('/') == std::string_view::npos);
}

}  // namespace shardtune::weights
