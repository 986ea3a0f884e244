#pragma once

#include "text/jinja/value.h"

// Looking inside a value, as Jinja's sandbox does. What is not there is undefined; looking inside that is an error.
namespace shardtune::text::jinja {

// `owner.name`: a method wins over a key of the same name, so `schema.items` is never the key "items".
Value get_attribute(const Value& owner, const Text& name);

// `owner[key]`: a key wins over a method.
Value get_item(const Value& owner, const Value& key);

// `owner[start:stop:step]`, where None stands for a part left out.
Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step);

}  // namespace shardtune::text::jinja
