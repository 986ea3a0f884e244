#pragma once

#include <cstdint>

#include "text/jinja/value.h"

// Python's operators. Integers have 64 bits, and a result that needs more is an error.
namespace shardtune::text::jinja {

enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

Value apply(Operator op, const Value& left, const Value& right);

bool equal(const Value& left, const Value& right);

// Orders entries by their keys, keeping the order of equal ones.
void sort_by_key(Entries& entries, bool descending);

int64_t truncate(double number);

}  // namespace shardtune::text::jinja
