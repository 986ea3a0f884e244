#pragma once

#include "text/jinja/syntax.h"

namespace shardtune::text::jinja {

// Does what Jinja does with names before it renders anything.
//
// It fills each scope's `hidden_names`. Jinja takes a name for a scope's own variable if the scope's first mention of
// it is a `set` outside any `if`, and no scope around it mentions it. Until that `set` runs, loops and macros inside
// the scope find the name undefined even if the caller passed it.
//
// It also fails on an unknown filter or test, unless an `if` may keep the template from reaching it.
void resolve_names(Block& root);

}  // namespace shardtune::text::jinja
