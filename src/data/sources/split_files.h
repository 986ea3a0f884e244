#pragma once

#include <functional>
#include <string>
#include <vector>

#include "data/sources/sources.h"
#include "data/sources/split_names.h"

namespace shardtune::data {

// A folder here or on the Hub.
struct DataFolder {
  bool has(const std::string& path) const;
  std::string name_of(const std::string& path) const;
  DataFolder below(const std::string& folder) const;

  // Throws an InputError, before any download, if the type is not supported.
  DataFile open(const std::string& path) const;

  std::string name;  // As a recipe would name it.
  Paths paths;       // Of all its files, sorted.
  std::function<fs::path(const std::string& path)> fetch;
  bool is_local = false;
  bool is_parquet_export = false;  // The Hub's own copy of a data set.
  std::string delimiter;           // Both as its card says, or empty.
  std::string encoding;
};

// The files that hold the source's subset and split, as Hugging Face's `datasets` finds them: by the card, by what
// save_to_disk wrote, or else by their paths. Throws an InputError where that would join subsets, mix splits, or leave
// out rows that are in no split.
std::vector<DataFile> files_of_split(const DataFolder& folder, const Source& source);

// What there is to choose, by the same rules. It fetches no file of rows.
Offer offer_of(const DataFolder& folder, const std::string& subset);

}  // namespace shardtune::data
