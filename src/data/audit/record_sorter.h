#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "base/file.h"
#include "data/store/dataset.h"

namespace shardtune::data {

// One sample, by two hashes: what it is about, and what it says of that.
struct Record {
  auto operator<=>(const Record&) const = default;

  uint64_t key = 0;
  uint64_t value = 0;
  Origin origin;
  int64_t index = 0;
};

// An external merge sort. It keeps one run in memory, and the others in a scratch file.
class RecordSorter {
 public:
  explicit RecordSorter(int64_t run_length = int64_t{1} << 16) : run_length_(run_length) {}

  void add(const Record& record);

  // Visits all in ascending order. Call it once, after the last `add`.
  void drain(const std::function<void(const Record&)>& visit);

 private:
  void write_run();

  int64_t run_length_;
  std::vector<Record> run_;
  std::optional<File> file_;
  int64_t written_ = 0;  // Records.
};

}  // namespace shardtune::data
