#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Sizes, counts and times as people read them.
namespace shardtune {

std::string format_bytes(int64_t bytes);                    // "256.6 MiB"
std::string format_count(int64_t count);                    // "134,515,008"
std::string format_duration(double seconds);                // "42s", "3m05s", "2h10m"
std::string counted(int64_t count, std::string_view noun);  // "1 row", "2,000 rows"

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

}  // namespace shardtune
