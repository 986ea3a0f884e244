#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace shardtune::text::jinja {

// Throws Error, with the line, if the template is malformed or uses a tag that is not supported.
Block parse(std::string_view source);

}  // namespace shardtune::text::jinja
