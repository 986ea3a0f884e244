#include "serve/fields.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "serve/http.h"

namespace shardtune::serve {

void refuse_field(const std::string& name, std::string_view wanted) {
  throw Refusal(Status::kBadInput, fmt::format("{} must be {}", name, wanted), name);
}

void refuse_other_fields(const Json& body, std::initializer_list<std::string_view> known) {
  for (const auto& [name, value] : body.items()) {
    if (value.is_null() || std::ranges::find(known, name) != known.end()) continue;
    const std::string fix = known.size() == 0 ? "leave it out" : fmt::format("use {}", fmt::join(known, ", "));
    throw Refusal(Status::kBadInput, fmt::format("{} is not supported here; {}", name, fix), name);
  }
}

const Json& field_of(const Json& body, std::string_view name) {
  static const Json absent;
  return body.contains(name) ? body.at(name) : absent;
}

std::string text_field(const Json& body, const std::string& name) {
  const Json& value = field_of(body, name);
  if (value.is_null()) return "";
  if (!value.is_string() || value.get<std::string>().find('\0') != std::string::npos) refuse_field(name, "a text");
  return value;
}

bool flag_field(const Json& body, const std::string& name) {
  const Json& value = field_of(body, name);
  if (!value.is_null() && !value.is_boolean()) refuse_field(name, "true or false");
  return value == true;
}

std::optional<int64_t> integer_field(const Json& body, const std::string& name, int64_t lowest, int64_t highest) {
  const Json& value = field_of(body, name);
  if (value.is_null()) return std::nullopt;
  if (!value.is_number_integer() || value < lowest || value > highest)
    refuse_field(name, fmt::format("a whole number from {} to {}", lowest, highest));
  return value.get<int64_t>();
}

std::optional<double> number_field(const Json& body, const std::string& name, double lowest, double highest) {
  const Json& value = field_of(body, name);
  if (value.is_null()) return std::nullopt;
  if (!value.is_number() || value < lowest || value > highest)
    refuse_field(name, fmt::format("a number from {} to {}", lowest, highest));
  return value.get<double>();
}

Json object_field(const Json& body, const std::string& name) {
  const Json& value = field_of(body, name);
  if (value.is_null()) return Json::object();
  if (!value.is_object()) refuse_field(name, "an object");
  return value;
}

}  // namespace shardtune::serve
