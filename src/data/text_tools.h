#pragma once

#include <string>
#include <string_view>

namespace shardtune::data {

constexpr std::string_view kWhitespace = " \t\r\n";

inline bool is_blank(std::string_view text) { return text.find_first_not_of(kWhitespace) == std::string_view::npos; }

std::string_view trimmed(std::string_view text);

// Lowers ASCII letters only.
std::string lower_case(std::string_view text);

// `text` in double quotes for a message: on one line, and cut short if it is long.
std::string excerpt(std::string_view text);

bool is_utf8(std::string_view text);

}  // namespace shardtune::data
