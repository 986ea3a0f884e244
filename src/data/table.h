#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/file.h"
#include "base/json_fwd.h"

namespace shardtune::data {

// A file's rows, whatever its syntax. A malformed row throws only when it is asked for, so that of several bad rows
// the first is reported, whatever is wrong with it.
class Table {
 public:
  Table() = default;
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  virtual ~Table() = default;

  virtual int64_t size() const = 0;

  // An object from column name to value; a CSV cell is always a string. May be called from several threads.
  // Throws an InputError that leaves the place to the caller.
  virtual Json row(int64_t index) const = 0;

  // The file and the line on which the row starts.
  virtual std::string place(int64_t index) const = 0;
};

// JSON Lines, or one JSON array of rows.
std::unique_ptr<Table> read_json_table(const fs::path& path);

// Comma-separated values under a header.
std::unique_ptr<Table> read_csv_table(const fs::path& path);

}  // namespace shardtune::data
