#include "data/schema/media.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/spelling.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

using NameAndMedium = std::pair<std::string_view, std::string_view>;

constexpr auto kMediaStems = std::to_array<NameAndMedium>(
    {{"image", "an image"}, {"img", "an image"}, {"video", "a video"}, {"audio", "audio"}});
constexpr auto kOtherMediaNames = std::to_array<NameAndMedium>({{"pixel_values", "an image"},
                                                                {"pixel_values_videos", "a video"},
                                                                {"inline_data", "a file"},
                                                                {"file_data", "a file"}});
constexpr auto kMediaPrefixes = std::to_array<std::string_view>({"input_", "output_", "rejected_", "decoded_"});
constexpr auto kMediaSuffixes =
    std::to_array<std::string_view>({"url", "path", "file", "filename", "bytes", "data", "base64", "b64", "list"});

// What a column, a key or a type of part with this name holds, such as "an image" for images, image_url, input_image
// and image_2. Empty for any other name, such as image_id or image_caption.
std::string_view medium_named(std::string_view spelling) {
  const std::string key = column_key(spelling);
  std::string_view name = key;
  for (const auto& [other, medium] : kOtherMediaNames) {
    if (name == other) return medium;
  }
  for (const std::string_view prefix : kMediaPrefixes) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  for (const auto& [stem, medium] : kMediaStems) {
    if (!name.starts_with(stem)) continue;
    name.remove_prefix(stem.size());
    if (name.ends_with('s') && name != "_bytes") name.remove_suffix(1);
    name = trim(name, "_ ");
    const bool is_numbered = name.find_first_not_of("0123456789") == std::string_view::npos;
    return is_numbered || std::ranges::count(kMediaSuffixes, name) > 0 ? medium : "";
  }
  return "";
}

// Tables fill the place of a missing picture with null, an empty list, or a struct of nulls.
bool holds_something(const Json& value) {
  if (value.is_structured()) return std::ranges::any_of(value, holds_something);
  if (!value.is_string()) return !value.is_null() && value != false;
  const std::string_view text = trimmed(value.get_ref<const std::string&>());
  return !text.empty() && text != "[]" && text != "{}" && text != "null";
}

// As datasets stores its Image, Video and Audio features, under whatever name.
bool is_stored_file(const Json& value) {
  if (value.is_array()) return std::ranges::any_of(value, is_stored_file);
  return value.contains("bytes") && value.at("bytes").is_binary();
}

// Not a list of files in JSON, nor a file itself as a data: URL.
bool is_ordinary_text(const Json& cell) {
  const std::string_view text = cell.is_string() ? trimmed(cell.get_ref<const std::string&>()) : "";
  return !text.starts_with("[\"") && !text.starts_with("['") && !text.starts_with("data:");
}

// LLaVA's and LLaMA-Factory's mark for where the picture goes.
bool has_placeholder(const Json& row, const std::string& column) {
  if (!row.contains(column) || !row.at(column).is_string()) return false;
  const auto& text = row.at(column).get_ref<const std::string&>();
  return has_text(text, "<image>") || has_text(text, "<video>") || has_text(text, "<audio>");
}

bool has_role(const std::string& name, const Columns& columns) {
  return name == columns.input || name == columns.answer || name == columns.rejected ||
         name == columns.rejected_prompt || name == columns.system ||
         std::ranges::count(columns.more_inputs, name) + std::ranges::count(columns.labels, name) > 0;
}

std::string_view medium_of_type(const Json& part) {
  return part.contains("type") && part.at("type").is_string() ? medium_named(part.at("type").get<std::string>()) : "";
}

// By its type, as in {"type": "image"}, or by a filled key, as in {"images": ["cat.png"]}.
std::string_view medium_in(const Json& object) {
  if (!object.is_object()) return "";
  if (const std::string_view medium = medium_of_type(object); !medium.empty()) return medium;
  for (const auto& item : object.items()) {
    const std::string_view medium = medium_named(item.key());
    if (!medium.empty() && holds_something(item.value())) return medium;
  }
  return "";
}

// A tool may return any JSON, such as a search hit with the type "video" and a title. A part has no such other keys.
std::string_view medium_in_result(const Json& part) {
  constexpr auto kPartKeys = std::to_array<std::string_view>(
      {"type", "text", "url", "path", "source", "data", "base64", "mimeType", "mime_type", "detail", "index"});
  if (medium_of_type(part).empty()) return "";
  for (const auto& item : part.items()) {
    if (std::ranges::count(kPartKeys, item.key()) == 0 && medium_named(item.key()).empty()) return "";
  }
  return medium_of_type(part);
}

}  // namespace

void refuse_media_columns(const Json& row, const Columns& columns, std::string_view subject) {
  std::string cause;
  std::vector<std::string> renames;
  for (const auto& [name, cell] : row.get_ref<const Json::object_t&>()) {
    std::string_view medium = medium_named(name);
    if (medium.empty() && name != "unused" && is_stored_file(cell)) medium = "an image, a video or audio";
    if (medium.empty() || !holds_something(cell) || has_role(name, columns)) continue;
    if (columns.are_chosen_from_text && is_ordinary_text(cell) && !has_placeholder(row, columns.input)) continue;
    if (cause.empty()) cause = fmt::format("{} in {}", medium, excerpt(name));
    renames.push_back(name + "=unused");
  }
  if (renames.empty()) return;
  const std::string listed = renames.size() == 1 ? renames.front() : fmt::format("[{}]", fmt::join(renames, ","));
  throw InputError("{} has {}, but only text is trained; leave out such rows, or to train on their text alone add {}",
                   subject, cause, shell_quote("data.rename=" + listed));
}

void refuse_media_in_message(const Json& message, size_t number, bool is_tool_result) {
  const auto refuse = [&](std::string_view medium) {
    if (medium.empty()) return;
    throw InputError("message {} has {}, but only text is trained; leave out such rows, or keep only their text",
                     number, medium);
  };
  refuse(medium_in(message));
  const auto content = message.find("content");
  if (content == message.end()) return;
  const auto medium_of_part = is_tool_result ? medium_in_result : medium_in;
  if (!content->is_array()) return refuse(medium_of_part(*content));
  for (const Json& part : *content) refuse(medium_of_part(part));
}

}  // namespace shardtune::data
