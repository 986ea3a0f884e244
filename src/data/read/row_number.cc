#include "data/read/row_number.h"

#include <algorithm>
#include <limits>

#include "data/read/table.h"

namespace shardtune::data {

std::string RowNumber::text() const {
  if (line == 0) return row == 0 ? "" : fmt::format("row {}", row);
  return row == 0 ? fmt::format("line {}", line) : fmt::format("line {} (row {})", line, row);
}

RowNumber RowNumbering::next(const Place& place) {
  const auto narrowed = [](int64_t number) {
    return static_cast<uint32_t>(std::min<int64_t>(number, std::numeric_limits<uint32_t>::max()));
  };
  rows_ = place.row > 0 ? place.row : rows_ + 1;
  if (!lines_above_) lines_above_ = place.line - rows_;
  const bool is_line_enough = place.line > 0 && place.line - rows_ == *lines_above_;
  return {narrowed(place.line), is_line_enough ? 0 : narrowed(rows_)};
}

}  // namespace shardtune::data
