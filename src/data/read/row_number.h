#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>

namespace shardtune::data {

struct Place;

// By which someone finds a row in its file. Both count from 1, and are 0 where they would tell nothing more.
struct RowNumber {
  auto operator<=>(const RowNumber&) const = default;
  std::string text() const;  // "line 7", "row 5", "line 7 (row 5)", or empty for a piece of one long text.

  uint32_t line = 0;
  uint32_t row = 0;
};

// Numbers all the rows of one file, in order. The line is enough while each row has one of its own.
class RowNumbering {
 public:
  RowNumber next(const Place& place);

 private:
  int64_t rows_ = 0;
  std::optional<int64_t> lines_above_;  // Of the first row.
};

}  // namespace shardtune::data
