#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "data/options.h"
#include "data/scratch_file.h"
#include "data/store/dataset.h"

// A tokenised set as the cache stores it, in the host's byte order:
//
//   for each sequence, its input ids, its labels and any targets, or a prompt's record
//   for each sequence, a Dataset::Entry
//   the Dataset::Facts and the Reading, as CBOR
//   where the last two begin, a checksum of all the above, and the version
namespace shardtune::data {

constexpr uint64_t kSampleFileVersion = 5;

// How a set's files were read. What they do not all share is left on auto.
struct Reading {
  std::string summary;  // As in: prompt_answer from "question" and "answer"
  std::vector<std::string> notes;
  Format format = Format::kAuto;
  std::vector<std::string> prompt;
  std::string answer;
  std::string rejected;
  std::vector<std::string> labels;
  bool has_chats = false;
  std::vector<std::string> class_names;  // What labels that are numbers stand for, if the files say.
};

struct FileSamples {
  Dataset dataset;  // May be empty.
  Reading reading;
};

class SampleWriter {
 public:
  // `file` is empty, and outlives the writer.
  explicit SampleWriter(const File& file);

  // `record` is a prompt's, as prompt_record.h lays it out.
  void add(Sample sequence, std::span<const float> targets, Kin kin, Origin origin, std::string_view record = {});
  void finish(const Dataset::Facts& facts, const Reading& reading);

 private:
  const File& file_;
  File index_file_;
  Appender tokens_;
  Appender index_;
};

// Nothing if the file is of another version, cut short or changed.
std::optional<FileSamples> open_sample_file(const File& file);

}  // namespace shardtune::data
