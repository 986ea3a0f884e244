#pragma once

#include <cstdint>
#include <optional>

#include "data/encode/chat_format.h"
#include "data/options.h"
#include "data/store/dataset.h"

// The data layer turns files into tokenised samples. Each of its folders uses only those above it in this list:
//
//   read/     a file of any syntax as rows
//   sources/  which files a recipe's paths, patterns and Hub names stand for
//   schema/   what a row's columns mean
//   encode/   a row as token ids and labels
//   store/    samples on disk, their cache and their order
//
// Beside them, audit/ looks over what was loaded, and synthetic/ makes data sets to try.
//
// This header and file_reader.h drive them all. Both functions log a summary of each set, give the same result for any
// number of `threads`, and throw an InputError for the first bad row or for a set that is left empty.
namespace shardtune::data {

struct LoadedData {
  Dataset train;
  std::optional<Dataset> validation;
  DataOptions resolved;  // With what `auto` chose. Loading with these gives the same sets.
  ChatFormat format;     // Likewise. It prompts a model as these samples do.
  bool has_chats = false;
};

// `seed` picks the samples that a validation fraction holds out. The classes are those of `options` if the training
// file has no others, and otherwise its own.
LoadedData load_data(const DataOptions& options, const ChatFormat& given, uint64_t seed, int threads);

// The validation files alone, read with the format, columns, classes and max_length of `options`.
Dataset load_validation(const DataOptions& options, const ChatFormat& format, int threads);

}  // namespace shardtune::data
