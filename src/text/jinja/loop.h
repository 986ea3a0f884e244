#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "text/jinja/value.h"

namespace shardtune::text::jinja {

// The `loop` variable. It takes items from its source only as it needs them, because a loop's condition may read
// what the body has changed.
class Loop : public Object, public std::enable_shared_from_this<Loop> {
 public:
  using Source = std::function<const Value*()>;  // Null at the end.

  explicit Loop(Source source) : source_(std::move(source)) {}

  // Moves on to the next item, if there is one.
  const Value* advance();

  // Lets go of the source and its items. A template that kept the variable can no longer read it.
  void close();

  std::string_view type_name() const override { return "loop"; }
  std::optional<Value> attribute(std::string_view name) override;

 private:
  const Value* item(size_t index);
  int64_t length();
  Value cycle(Arguments& arguments) const;
  Value changed(Arguments& arguments);

  Source source_;
  std::vector<const Value*> items_;
  int64_t index_ = -1;
  bool fetching_ = false;
  Value last_seen_;  // By `changed`.
};

}  // namespace shardtune::text::jinja
