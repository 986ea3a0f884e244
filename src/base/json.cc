#include "base/json.h"

#include <algorithm>

#include "base/error.h"
#include "base/untrusted_json.h"

template class nlohmann::basic_json<nlohmann::ordered_map>;

namespace shardtune {

Json read_json_object(const fs::path& path) {
  // A model's config may hold numbers that are not JSON.
  if (path.filename() == "config.json") return read_settings(path);
  try {
    Json value = Json::parse(read_file(path));
    if (value.is_object()) return value;
    throw InputError("{}: expected a JSON object but found {}; replace the file", path.string(), value.type_name());
  } catch (const Json::exception& error) {
    throw InputError("{}: {}; repair the file or fetch it again", path.string(), json_error_text(error));
  }
}

void write_json_file(const fs::path& path, const Json& value) { write_file_atomically(path, value.dump(2) + "\n"); }

std::string json_error_text(const nlohmann::json::exception& error) {
  const std::string_view text = error.what();
  const size_t prefix_end = text.find("] ");
  std::string cause(prefix_end == std::string_view::npos ? text : text.substr(prefix_end + 2));
  // It quotes the bytes up to the fault, which may end inside a character.
  std::ranges::replace_if(cause, [](unsigned char byte) { return byte > '~'; }, '?');
  return cause;
}

}  // namespace shardtune
