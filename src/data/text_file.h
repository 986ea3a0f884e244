#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/file.h"

namespace shardtune::data {

constexpr std::string_view kNotUtf8 =
    "the text is not valid UTF-8 (it may be Windows-1252 or Latin-1); save the file as UTF-8";

// A file's contents without a byte-order mark. Throws InputError if it is UTF-16, compressed or otherwise no text.
// Whether it is valid UTF-8 is for the caller to check, who can name the row.
std::string read_text_file(const fs::path& path);

// "train.csv, line 7".
std::string place_in(const fs::path& path, int64_t line);

// Cuts the first line off `text` and returns it. Lines end in LF, CRLF or CR.
std::string_view take_line(std::string_view& text);

int64_t count_line_breaks(std::string_view text);

}  // namespace shardtune::data
