#pragma once

#include <string>
#include <vector>

#include "data/options.h"
#include "data/read/data_file.h"
#include "data/sources/split.h"

// Which files the rows come from: paths, patterns, folders and Hub data sets, with their splits and dataset cards.
namespace shardtune::data {

// The choices in a folder or a Hub data set.
struct Offer {
  bool is_on_hub = false;
  std::vector<std::string> subsets;
  std::string subset;               // The one that was asked for, or else the default, or else the first.
  std::vector<std::string> splits;  // Of that subset. None if its rows are not divided.
};

// Where the rows of the training or the validation set come from.
struct Source {
  static Source of_training(const DataOptions& options);
  static Source of_validation(const DataOptions& options);

  // The files in order: those that a pattern matches by name, and of a folder or a Hub data set those of the split.
  // Throws an InputError if an entry gives none, and without `may_download` if they are not in the Hub's cache.
  std::vector<DataFile> files(bool may_download = true) const;

  // Of the first entry. A file or a pattern offers nothing.
  Offer offer() const;

  // As the recipe has it, for messages.
  std::string name() const;

  std::vector<std::string> entries;
  std::string split_text;
  Split split;
  std::string subset;
  bool is_validation = false;
  bool is_second_split = false;  // Of the entries that training takes another from.
  std::string hub_token;         // In place of the environment's, unless empty.
  DataOptions reading;           // For files whose rows must be compared.
};

// A word for the training set that can be part of a folder's name: train for data/train.csv.
std::string short_name(const DataOptions& options);

}  // namespace shardtune::data
