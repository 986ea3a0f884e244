#pragma once

#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/result.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/read/table.h"

namespace shardtune::data {

// A table whose rows come from Arrow in batches, as those of Parquet and of Arrow's own files do.
class ArrowRows : public Table {
 public:
  std::optional<Row> next() final;
  std::vector<std::string> class_names(const std::string& column) const final;

 protected:
  static constexpr int32_t kLongestThriftList = 32'767;

  // `kind` is the file's type, for messages.
  ArrowRows(const DataFile& file, std::string_view kind);

  // Null at the end, after which it is not called again. Errors leave the place to the caller, as all below do.
  virtual std::shared_ptr<arrow::RecordBatch> next_batch() = 0;

  // Takes what Hugging Face's datasets has noted about the columns. `notes` may be null.
  void learn_features(const arrow::KeyValueMetadata* notes);

  // Arrow reports some faults by a status and some by an exception.
  void check(const std::function<arrow::Status()>& call) const;
  template <typename Call>
  auto checked(const Call& call) const {
    decltype(call()) result;
    check([&] { return (result = call()).status(); });
    return std::move(result).ValueUnsafe();
  }
  [[noreturn]] void refuse_damage(std::string_view cause) const;

  arrow::MemoryPool* memory() { return &memory_; }
  int64_t rows_read() const { return rows_read_; }

 private:
  std::string_view name_;
  std::string_view kind_;
  arrow::CappedMemoryPool memory_;
  Json features_ = Json::object();
  std::shared_ptr<arrow::RecordBatch> batch_;
  int64_t next_in_batch_ = 0;
  int64_t rows_read_ = 0;
  bool has_ended_ = false;
};

// The last `count` bytes, or all if there are fewer.
std::string ending_of(const DataFile& file, int64_t count);

}  // namespace shardtune::data
