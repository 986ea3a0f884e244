#include "text/jinja/loop.h"

#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/operators.h"

namespace shardtune::text::jinja {

const Value* Loop::advance() { return item(++index_); }

void Loop::close() {
  source_ = nullptr;
  items_.clear();
  last_seen_ = {};
}

const Value* Loop::item(size_t index) {
  while (items_.size() <= index) {
    if (std::exchange(fetching_, true)) fail("a loop's condition cannot look ahead in that loop");
    const Value* next = source_();
    fetching_ = false;
    if (next == nullptr) return nullptr;
    items_.push_back(next);
  }
  return items_[index];
}

int64_t Loop::length() {
  item(SIZE_MAX);
  return std::ssize(items_);
}

Value Loop::cycle(Arguments& arguments) const {
  const Items choices = arguments.take_all_positional();
  if (choices.empty()) fail("loop.cycle needs something to cycle through");
  return choices[index_ % choices.size()];
}

Value Loop::changed(Arguments& arguments) {
  if (!source_) unsupported("using a loop after its end");
  const Value previous = std::exchange(last_seen_, Value(arguments.take_all_positional()));
  return !equal(previous, last_seen_);
}

std::optional<Value> Loop::attribute(std::string_view name) {
  if (!source_) unsupported("using a loop after its end");
  if (name == "index0") return index_;
  if (name == "index") return index_ + 1;
  if (name == "first") return index_ == 0;
  if (name == "last") return item(index_ + 1) == nullptr;
  if (name == "length") return length();
  if (name == "revindex") return length() - index_;
  if (name == "revindex0") return length() - index_ - 1;
  if (name == "depth") return int64_t{1};
  if (name == "depth0") return int64_t{0};
  if (name == "previtem" && index_ > 0) return *item(index_ - 1);
  if (name == "nextitem" && item(index_ + 1) != nullptr) return *item(index_ + 1);
  if (name == "cycle") return make_function("cycle", std::bind_front(&Loop::cycle, shared_from_this()));
  if (name == "changed") return make_function("changed", std::bind_front(&Loop::changed, shared_from_this()));
  return std::nullopt;
}

}  // namespace shardtune::text::jinja
