#include "data/audit/record_sorter.h"

#include <algorithm>
#include <queue>
#include <span>
#include <utility>

#include "data/scratch_file.h"

namespace shardtune::data {
namespace {

constexpr int64_t kRecordBytes = sizeof(Record);
constexpr int64_t kRecordsReadAtOnce = 64;

// Reads the records [next, end) of a file.
struct RunReader {
  std::optional<Record> take(const File& file) {
    if (ahead.empty()) {
      if (next == end) return std::nullopt;
      ahead.resize(std::min(kRecordsReadAtOnce, end - next));
      file.read_at(next * kRecordBytes, std::as_writable_bytes(std::span(ahead)));
      next += std::ssize(ahead);
      std::ranges::reverse(ahead);
    }
    const Record record = ahead.back();
    ahead.pop_back();
    return record;
  }

  int64_t next = 0;
  int64_t end = 0;
  std::vector<Record> ahead;  // The last first.
};

}  // namespace

void RecordSorter::add(const Record& record) {
  if (std::ssize(run_) == run_length_) write_run();
  run_.push_back(record);
}

void RecordSorter::write_run() {
  std::ranges::sort(run_);
  if (!file_) file_.emplace(scratch_file());
  file_->write_at(written_ * kRecordBytes, std::as_bytes(std::span(run_)));
  written_ += std::ssize(run_);
  run_.clear();
}

void RecordSorter::drain(const std::function<void(const Record&)>& visit) {
  if (file_) write_run();
  std::ranges::sort(run_);
  for (const Record& record : std::exchange(run_, {})) visit(record);
  if (!file_) return;

  const File& file = *file_;
  using Head = std::pair<Record, size_t>;  // With its reader.
  std::priority_queue<Head, std::vector<Head>, std::greater<>> heads;
  std::vector<RunReader> readers;
  const auto advance = [&](size_t reader) {
    if (const std::optional<Record> record = readers[reader].take(file)) heads.emplace(*record, reader);
  };
  for (int64_t begin = 0; begin < written_; begin += run_length_) {
    readers.push_back({begin, std::min(begin + run_length_, written_)});
    advance(readers.size() - 1);
  }
  while (!heads.empty()) {
    const auto [record, reader] = heads.top();
    heads.pop();
    visit(record);
    advance(reader);
  }
}

}  // namespace shardtune::data
