#pragma once

#include <ctime>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "text/jinja/arguments.h"
#include "text/jinja/value.h"

// What a template can name without defining it: filters, tests, methods and global functions.
namespace shardtune::text::jinja {

// A filter, test or method of `self`. One with no `function` exists in Jinja or Python, but not here.
struct Builtin {
  std::string_view name;
  Value (*function)(const Value& self, Arguments& arguments) = nullptr;

  Value operator()(const Value& self, Arguments arguments) const;
};

using Builtins = std::span<const Builtin>;

Builtins scalar_filters();
Builtins sequence_filters();
Builtins tests();
Builtins string_methods();

// Null if there is none of that name.
const Builtin* find_builtin(Builtins table, std::string_view name);
const Builtin* find_filter(std::string_view name);

// These fail if there is none.
const Builtin& filter_named(std::string_view name);
const Builtin& test_named(std::string_view name);

// `self.name`, if Python's type has such a method.
std::optional<Value> find_method(const Value& self, const Text& name);

std::optional<Value> find_global(std::string_view name);

std::tm local_time();

// The function `strftime_now`, for which it is that moment.
Value strftime_at(const std::tm& moment);

// `captured` is the extent of the values that `body` holds on to.
Value make_function(std::string_view name, std::function<Value(Arguments&)> body, Extent captured = {});

// The entries of Python's `dict(...)`.
Entries entries_from(Arguments& arguments);

}  // namespace shardtune::text::jinja
