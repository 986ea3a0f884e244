#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/file.h"

namespace shardtune::data {

enum class FileType { kParquet, kJson, kCsv, kTsv, kText };

// By the extension, before any of gzip or zstd.
std::optional<FileType> type_of(const fs::path& path);

// A file of rows that can be read any number of times.
struct DataFile {
  // Throws an InputError if it cannot be read or its type is not supported.
  static DataFile at(const fs::path& path, std::string name);

  std::string name;  // For messages.
  fs::path path;
  FileType type = FileType::kJson;
  int64_t bytes = 0;
  std::shared_ptr<const File> copy;  // Of a pipe, which gives its contents only once.
};

}  // namespace shardtune::data
