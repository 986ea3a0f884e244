#include "text/jinja/arguments.h"

#include <algorithm>

#include "text/jinja/error.h"

namespace shardtune::text::jinja {

std::optional<Value> Arguments::take_optional(std::string_view name) {
  if (has_positional()) return std::move(positional_[taken_++]);
  const auto found = std::ranges::find(named_, name, [](const auto& entry) { return entry.first.view(); });
  if (found == named_.end()) return std::nullopt;
  Value value = std::move(found->second);
  named_.erase(found);
  return value;
}

Value Arguments::take(std::string_view name) {
  std::optional<Value> value = take_optional(name);
  if (!value) fail("the argument '", name, "' is missing");
  return *std::move(value);
}

Items Arguments::take_all_positional() {
  Items rest;
  while (has_positional()) rest.push_back(std::move(positional_[taken_++]));
  return rest;
}

Entries Arguments::take_all_named() {
  Entries rest;
  for (auto& [name, value] : std::exchange(named_, {})) set_entry(rest, std::move(name), std::move(value));
  return rest;
}

void Arguments::finish(std::string_view callee) const {
  if (has_positional()) fail("too many arguments for '", callee, "'");
  if (!named_.empty()) fail("unexpected argument '", named_.front().first.view(), "' for '", callee, "'");
}

}  // namespace shardtune::text::jinja
