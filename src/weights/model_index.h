#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "weights/safetensors.h"

// How a Hugging Face folder spreads its tensors over files.
namespace shardtune::weights {

inline constexpr const char* kSingleFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

struct ModelFile {
  std::string name;
  std::vector<TensorInfo> tensors;
};

// Keeps the order, and gives each file at most `file_bytes` or one tensor. A lone file is kSingleFile.
std::vector<ModelFile> cut_into_files(std::span<const TensorInfo> tensors, int64_t file_bytes);

// The contents of kIndexFile.
std::string index_text(std::span<const ModelFile> files);

// The files that an index names, none of which lies outside its folder. Throws InputError.
std::set<std::string> indexed_files(const fs::path& index);

// Whether a folder's weights would be read from a file of this name.
bool is_model_file(std::string_view name);

}  // namespace shardtune::weights
