#include "base/error.h"

namespace shardtune {

void report_bug(std::string_view expectation, std::source_location where) {
  throw std::logic_error(
      fmt::format("bug in shardtune at {}:{}: expected {}", where.file_name(), where.line(), expectation));
}

}  // namespace shardtune
