#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/file.h"
#include "data/parquet/encodings.h"
#include "data/parquet/schema.h"

namespace shardtune::data::parquet {

// The entries of one leaf in one row group, with one page in memory. An entry has two levels, which tell how deep into
// the column it is defined and which list it continues, and a value if it is defined all the way.
class ColumnReader {
 public:
  // `file` and `leaf` must outlive the reader.
  ColumnReader(const File& file, const Field& leaf, const Thrift& chunk);
  ColumnReader(const ColumnReader&) = delete;
  ColumnReader& operator=(const ColumnReader&) = delete;

  // Of the next entry. Past the last one, the first throws Damaged and the second is 0, as if a row began.
  int definition();
  int repetition();

  // Moves on. The bytes are those of the entry's value, if it has one that can be read, until the next call.
  std::string_view take();

 private:
  bool look_ahead();
  void read_page();
  std::string read_bytes(int64_t count) const;
  std::string decompressed(std::string_view bytes, int64_t size) const;

  const File& file_;
  const Field& leaf_;
  int64_t codec_ = 0;
  int64_t offset_ = 0;
  int64_t left_in_chunk_ = 0;

  std::string dictionary_page_;
  std::vector<std::string_view> dictionary_;

  std::string stored_page_;
  std::string page_;
  int64_t left_in_page_ = 0;
  RunDecoder repetitions_{{}, 0};
  RunDecoder definitions_{{}, 0};
  int64_t encoding_ = kPlain;
  std::string_view value_bytes_;
  ValueDecoder values_;  // Made for the first value, as a page of nulls may have no bytes for them at all.

  bool has_entry_ = false;
  int definition_ = 0;
  int repetition_ = 0;
};

}  // namespace shardtune::data::parquet
