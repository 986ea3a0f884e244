#pragma once

#include "text/jinja/arguments.h"
#include "text/jinja/value.h"

namespace shardtune::text::jinja {

// The `tojson` filter of transformers, which is Python's `json.dumps` and escapes no HTML.
Value to_json(const Value& value, Arguments& arguments);

}  // namespace shardtune::text::jinja
