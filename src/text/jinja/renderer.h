#pragma once

#include <string>

#include "text/jinja/scope.h"
#include "text/jinja/syntax.h"

namespace shardtune::text::jinja {

// Runs a template. Of two variables with one name the later counts. Throws Error, with the line.
std::string render(const Block& root, const Variables& variables);

}  // namespace shardtune::text::jinja
