#pragma once

#include <string>

#include "text/jinja/arguments.h"
#include "text/jinja/value.h"

namespace shardtune::text::jinja {

// Python's `pattern % values`, for the conversions s, r, d, i, e, f and g.
std::string format_percent(const Text& pattern, const Value& values);

// Python's `pattern.format(...)`, for the fields {}, {0} and {name}.
std::string format_braces(const Text& pattern, Arguments& arguments);

}  // namespace shardtune::text::jinja
