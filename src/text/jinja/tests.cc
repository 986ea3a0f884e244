// Jinja's tests, as in `value is defined`.
#include <array>

#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/letter_case.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace shardtune::text::jinja {
namespace {

template <Operator kOperator>
Value compared(const Value& value, Arguments& arguments) {
  return apply(kOperator, value, arguments.take("other"));
}

Value leaves_remainder(const Value& value, const Value& divisor, int64_t remainder) {
  return equal(apply(Operator::kModulo, value, divisor), remainder);
}

Value same_as(const Value& value, Arguments& arguments) {
  const Value other = arguments.take("other");
  if (!other.is_none() && !other.is_bool()) unsupported("sameas with anything but true, false or none");
  return value.type_name() == other.type_name() && equal(value, other);
}

// An undefined value has a length, items and a call operator, so Jinja takes it for a sequence and a function.
Value is_sequence(const Value& value, Arguments& /*arguments*/) {
  return is_iterable(value) && (value.list() == nullptr || value.is_indexed());
}

Value is_callable(const Value& value, Arguments& /*arguments*/) {
  return value.is_undefined() || (value.object() != nullptr && value.object()->is_callable());
}

constexpr auto kTests = std::to_array<Builtin>({
    {"defined", [](const Value& v, Arguments&) -> Value { return !v.is_undefined(); }},
    {"undefined", [](const Value& v, Arguments&) -> Value { return v.is_undefined(); }},
    {"none", [](const Value& v, Arguments&) -> Value { return v.is_none(); }},
    {"string", [](const Value& v, Arguments&) -> Value { return v.text() != nullptr; }},
    {"mapping", [](const Value& v, Arguments&) -> Value { return v.dict() != nullptr; }},
    {"iterable", [](const Value& v, Arguments&) -> Value { return is_iterable(v); }},
    {"boolean", [](const Value& v, Arguments&) -> Value { return v.is_bool(); }},
    {"true", [](const Value& v, Arguments&) -> Value { return v.is_bool() && v.truthy(); }},
    {"false", [](const Value& v, Arguments&) -> Value { return v.is_bool() && !v.truthy(); }},
    {"number", [](const Value& v, Arguments&) -> Value { return v.is_number(); }},
    {"integer", [](const Value& v, Arguments&) -> Value { return v.is_integer() && !v.is_bool(); }},
    {"float", [](const Value& v, Arguments&) -> Value { return v.is_float(); }},
    {"lower", [](const Value& v, Arguments&) -> Value { return is_lower(to_string(v)); }},
    {"upper", [](const Value& v, Arguments&) -> Value { return is_upper(to_string(v)); }},
    {"escaped", [](const Value& v, Arguments&) -> Value { return v.text() != nullptr && v.text()->is_markup(); }},
    {"filter", [](const Value& v, Arguments&) -> Value { return find_filter(to_string(v)) != nullptr; }},
    {"test", [](const Value& v, Arguments&) -> Value { return find_builtin(tests(), to_string(v)) != nullptr; }},
    {"even", [](const Value& v, Arguments&) { return leaves_remainder(v, int64_t{2}, 0); }},
    {"odd", [](const Value& v, Arguments&) { return leaves_remainder(v, int64_t{2}, 1); }},
    {"divisibleby", [](const Value& v, Arguments& arguments) { return leaves_remainder(v, arguments.take("num"), 0); }},
    {"sequence", is_sequence},
    {"callable", is_callable},
    {"sameas", same_as},
    {"in", compared<Operator::kIn>},
    {"equalto", compared<Operator::kEqual>},
    {"eq", compared<Operator::kEqual>},
    {"==", compared<Operator::kEqual>},
    {"ne", compared<Operator::kNotEqual>},
    {"!=", compared<Operator::kNotEqual>},
    {"lessthan", compared<Operator::kLess>},
    {"lt", compared<Operator::kLess>},
    {"<", compared<Operator::kLess>},
    {"le", compared<Operator::kLessOrEqual>},
    {"<=", compared<Operator::kLessOrEqual>},
    {"greaterthan", compared<Operator::kGreater>},
    {"gt", compared<Operator::kGreater>},
    {">", compared<Operator::kGreater>},
    {"ge", compared<Operator::kGreaterOrEqual>},
    {">=", compared<Operator::kGreaterOrEqual>},
});

}  // namespace

Builtins tests() { return kTests; }

}  // namespace shardtune::text::jinja
