#pragma once

#include <string>

#include "text/jinja/value.h"

// Values as Python writes them.
namespace shardtune::text::jinja {

void print(std::string& out, const Value& value);  // Appends `str(value)`.
std::string to_string(const Value& value);
Text to_text(const Value& value);  // The same, but a string stays itself.
std::string repr(const Value& value);

// `prefix` and then `code` as so many hexadecimal digits.
void append_escape(std::string& out, std::string_view prefix, char32_t code, int digits);

}  // namespace shardtune::text::jinja
