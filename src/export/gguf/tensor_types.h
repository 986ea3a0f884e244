#pragma once

#include <ggml.h>

#include <string_view>
#include <vector>

#include "export/gguf/architecture.h"

namespace shardtune::exporting::gguf {

// What `--dtype` names.
struct FileType {
  static const FileType& named(std::string_view name);  // One of kTypeNames.

  ggml_type usual;  // Of most matrices.
  int code;         // llama.cpp's llama_ftype.
};

// For each of the tensors, the type that llama-quantize gives it when it starts from a file in fp32.
std::vector<ggml_type> choose_types(const Architecture& architecture, const FileType& file_type);

}  // namespace shardtune::exporting::gguf
