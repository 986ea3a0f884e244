#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace shardtune::text::jinja {

// The arguments of one call. The callee takes its parameters in order, each by position or else by name, and the
// caller then checks that none is left over.
class Arguments {
 public:
  void add(Value value) { positional_.push_back(std::move(value)); }
  void add(Text name, Value value) { named_.emplace_back(std::move(name), std::move(value)); }

  std::optional<Value> take_optional(std::string_view name);
  Value take(std::string_view name);
  Value take(std::string_view name, const Value& fallback) { return take_optional(name).value_or(fallback); }

  bool has_positional() const { return taken_ < positional_.size(); }
  Items take_all_positional();
  Entries take_all_named();

  void finish(std::string_view callee) const;

 private:
  Items positional_;
  size_t taken_ = 0;
  std::vector<std::pair<Text, Value>> named_;
};

}  // namespace shardtune::text::jinja
