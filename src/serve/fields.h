#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

// The fields of a request's body. One that is null counts as absent, and one of the wrong kind is refused by name.
namespace shardtune::serve {

[[noreturn]] void refuse_field(const std::string& name, std::string_view wanted);
void refuse_other_fields(const Json& body, std::initializer_list<std::string_view> known);

const Json& field_of(const Json& body, std::string_view name);
std::string text_field(const Json& body, const std::string& name);
bool flag_field(const Json& body, const std::string& name);
std::optional<int64_t> integer_field(const Json& body, const std::string& name, int64_t lowest, int64_t highest);
std::optional<double> number_field(const Json& body, const std::string& name, double lowest, double highest);
Json object_field(const Json& body, const std::string& name);

inline Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace shardtune::serve
