#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardtune::data {

struct CsvRecord {
  std::string_view text;  // With its line break.
  int64_t line = 0;
  int64_t cells = 0;
  std::string fault;  // What is wrong with it, if anything.
};

// Where each record of a CSV file lies, up to and including the first malformed one. Blank lines are left out.
//
// Arrow decodes the cells, but cannot do this part: it numbers no lines, and after a stray or unclosed quote it
// carries on with the text changed or with several rows made one.
std::vector<CsvRecord> find_csv_records(std::string_view contents);

}  // namespace shardtune::data
