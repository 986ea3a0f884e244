#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "data/sources/split_names.h"

namespace shardtune::data {

// One of the `configs` in a data set's card.
struct DatasetConfig {
  std::string name;
  std::string folder;  // data_dir, to which the patterns are relative.
  Splits patterns;     // data_files. If there are none, the files' paths decide.
  std::string delimiter;
  std::string encoding;
  bool has_lines = false;  // Whether it says that each line of a text file is a row.
};

struct DatasetCard {
  // `readme` is README.md, and `yaml` is .huggingface.yaml, whose keys win. Either may be empty. Throws an InputError,
  // about `origin`, if `subset` leaves the config open, or that config asks for a way of reading that is not offered.
  static DatasetCard parse(const std::string& readme, const std::string& yaml, const std::string& subset,
                           const std::string& origin);

  // Of all its configs, and of the one that is taken without a subset, which is empty if the card leaves that open.
  static std::pair<std::vector<std::string>, std::string> config_names(const std::string& readme,
                                                                       const std::string& yaml,
                                                                       const std::string& origin);

  std::optional<DatasetConfig> config;  // The one that `subset` names, or else the default.
  std::vector<std::string> bare_names;  // Of the configs, if the card does not say where their files are.
};

}  // namespace shardtune::data
