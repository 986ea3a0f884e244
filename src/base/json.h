#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/file.h"
#include "base/json_fwd.h"

// Compiled once, in json.cc.
extern template class nlohmann::basic_json<nlohmann::ordered_map>;

namespace shardtune {

// Reads a file that holds one JSON object. Bad JSON is an InputError with its line and column.
Json read_json_object(const fs::path& path);

void write_json_file(const fs::path& path, const Json& value);

// The library's explanation without its "[json.exception...]" prefix.
std::string json_error_text(const nlohmann::json::exception& error);

}  // namespace shardtune
