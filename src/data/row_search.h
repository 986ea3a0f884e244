#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "data/sources/mix.h"

// Looks through a set's rows as its files have them. It needs no model, and keeps only the rows that it returns.
namespace shardtune::data {

struct RowQuery {
  std::string words;  // A row matches if its cells have them all, in any case. With none, every row does.
  int64_t offset = 0;
  int64_t limit = 0;
  int64_t count_beyond = 0;  // How many matches after those are counted before it gives up on the rest.
  std::function<bool()> is_abandoned;
};

struct FoundRows {
  std::vector<std::string> columns;
  std::vector<std::vector<std::string>> rows;  // A text for each column. A long one is cut around its first match.
  std::vector<std::string> places;             // As in "line 7". With the file's name, if there are several.
  std::vector<std::string> notes;              // On how the files were read.
  int64_t total = 0;
  bool has_more = false;  // Whether it gave up, so that `total` may be too low.
};

// Throws an InputError for a bad row, unless that comes after all the rows that were asked for.
FoundRows search_rows(std::span<const Part> parts, const RowQuery& query);

// The first rows of the first file alone, whatever the slice.
FoundRows first_rows(const Part& part, int64_t limit);

}  // namespace shardtune::data
