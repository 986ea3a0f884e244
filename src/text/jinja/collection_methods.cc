// The methods of Python's dict, list and tuple, and the choice of a method by type.
#include <algorithm>
#include <array>

#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/operators.h"

namespace shardtune::text::jinja {
namespace {

template <ListKind kKind>
Value view(const Value& self, Arguments& /*arguments*/) {
  return dict_view(self.as_dict(), kKind);
}

Value get(const Value& self, Arguments& arguments) {
  const Value* found = self.as_dict().find(arguments.take("key"));
  const Value fallback = arguments.take("default", nullptr);
  return found != nullptr ? *found : fallback;
}

Value copy(const Value& self, Arguments& /*arguments*/) { return self; }

Value count(const Value& self, Arguments& arguments) {
  const Value wanted = arguments.take("value");
  return int64_t{std::ranges::count_if(self.list()->items, [&](const Value& item) { return equal(item, wanted); })};
}

Value index(const Value& self, Arguments& arguments) {
  const Value wanted = arguments.take("value");
  const Items& items = self.list()->items;
  const auto found = std::ranges::find_if(items, [&](const Value& item) { return equal(item, wanted); });
  if (found == items.end()) fail("index: the value is not in the list");
  return int64_t{found - items.begin()};
}

constexpr auto kDictMethods = std::to_array<Builtin>({
    {"get", get},
    {"items", view<ListKind::kItems>},
    {"keys", view<ListKind::kKeys>},
    {"values", view<ListKind::kValues>},
    {"copy", copy},
    {"fromkeys"},
});
constexpr auto kListMethods = std::to_array<Builtin>({{"count", count}, {"index", index}, {"copy", copy}});

// The immutable sandbox hides these, and with them any key of the same name.
constexpr auto kDictMutators = std::to_array<Builtin>({{"clear"}, {"pop"}, {"popitem"}, {"setdefault"}, {"update"}});
constexpr auto kListMutators =
    std::to_array<Builtin>({{"append"}, {"clear"}, {"extend"}, {"insert"}, {"pop"}, {"remove"}, {"reverse"}, {"sort"}});

}  // namespace

std::optional<Value> find_method(const Value& self, const Text& name) {
  Builtins methods;
  Builtins mutators;
  if (self.text() != nullptr) {
    methods = string_methods();
  } else if (self.dict() != nullptr) {
    methods = kDictMethods;
    mutators = kDictMutators;
  } else if (self.is_indexed()) {
    methods = kListMethods;
    mutators = kListMutators;
  }
  if (find_builtin(mutators, name.view()) != nullptr) return Undefined{name, true};
  const Builtin* method = find_builtin(methods, name.view());
  if (method == nullptr) return std::nullopt;
  Extent captured;
  captured.include(self);
  const auto bound = [self, method](Arguments& arguments) { return (*method)(self, std::exchange(arguments, {})); };
  return make_function(method->name, bound, captured);
}

}  // namespace shardtune::text::jinja
