#pragma once

#include <string>
#include <string_view>

// Python's case conversions, in which one character may become several ("ß" to "SS").
namespace shardtune::text::jinja {

std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);
std::string capitalize(std::string_view text);
std::string to_title(std::string_view text);

// Whether the text has cased characters, and all are of that case.
bool is_lower(std::string_view text);
bool is_upper(std::string_view text);

}  // namespace shardtune::text::jinja
