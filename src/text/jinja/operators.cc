#include "text/jinja/operators.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <compare>

#include "text/jinja/budget.h"
#include "text/jinja/error.h"
#include "text/jinja/format.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace shardtune::text::jinja {
namespace {

[[noreturn]] void fail_operands(std::string_view verb, const Value& left, const Value& right) {
  left.require_defined();
  right.require_defined();
  fail("cannot ", verb, " ", left.type_name(), " and ", right.type_name());
}

void check_overflow(bool overflowed) {
  if (overflowed) unsupported("an integer beyond 64 bits");
}

bool is_list_or_tuple(const Value& value) { return value.is_list(ListKind::kList) || value.is_list(ListKind::kTuple); }

bool are_alike_lists(const Value& left, const Value& right) {
  return is_list_or_tuple(left) && right.is_list(left.list()->kind);
}

void spend_on_comparing(const Value& value) {
  spend_bytes(16 + (value.text() != nullptr ? value.text()->view().size() : 0));
}

std::partial_ordering compare(const Value& left, const Value& right) {
  spend_on_comparing(right);
  if (left.is_integer() && right.is_integer()) return left.as_integer() <=> right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_float() <=> right.as_float();
  // UTF-8 bytes sort as their code points do.
  if (left.text() != nullptr && right.text() != nullptr) return left.text()->view() <=> right.text()->view();
  if (!are_alike_lists(left, right)) fail_operands("compare", left, right);
  const Items& a = left.list()->items;
  const Items& b = right.list()->items;
  const auto [in_a, in_b] = std::ranges::mismatch(a, b, equal);
  return in_a == a.end() || in_b == b.end() ? a.size() <=> b.size() : compare(*in_a, *in_b);
}

bool contains(const Value& container, const Value& item) {
  if (const Text* text = container.text()) return text->view().find(item.as_text().view()) != std::string_view::npos;
  if (const Dict* dict = container.dict()) return dict->find(item) != nullptr;
  if (!is_iterable(container)) fail("cannot look for something in ", container.type_name());
  Iterator iterator(container);
  while (const Value* candidate = iterator.next()) {
    if (equal(*candidate, item)) return true;
  }
  return false;
}

Value float_arithmetic(Operator op, double a, double b) {
  if (op == Operator::kAdd) return a + b;
  if (op == Operator::kSubtract) return a - b;
  if (op == Operator::kMultiply) return a * b;
  if (op == Operator::kPower) {
    const double power = std::pow(a, b);
    if (!std::isfinite(power) && std::isfinite(a) && std::isfinite(b)) fail("the power has no finite real value");
    return power;
  }
  if (b == 0) fail("division by zero");
  if (op == Operator::kDivide) return a / b;
  // The remainder takes the divisor's sign.
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  if (op == Operator::kModulo) return std::copysign(remainder, b);
  return std::copysign(std::round((a - remainder) / b), a / b);
}

int64_t integer_power(int64_t base, int64_t exponent) {
  int64_t power = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) check_overflow(__builtin_mul_overflow(power, base, &power));
    if (exponent > 1) check_overflow(__builtin_mul_overflow(base, base, &base));
  }
  return power;
}

int64_t integer_arithmetic(Operator op, int64_t a, int64_t b) {
  int64_t result = 0;
  if (op == Operator::kAdd) {
    check_overflow(__builtin_add_overflow(a, b, &result));
  } else if (op == Operator::kSubtract) {
    check_overflow(__builtin_sub_overflow(a, b, &result));
  } else if (op == Operator::kMultiply) {
    check_overflow(__builtin_mul_overflow(a, b, &result));
  } else if (op == Operator::kPower) {
    result = integer_power(a, b);
  } else {
    if (b == 0) fail("division by zero");
    check_overflow(a == INT64_MIN && b == -1);
    const int64_t round_down = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
    result = op == Operator::kModulo ? (a % b) + (round_down * b) : (a / b) - round_down;
  }
  return result;
}

Value join_texts(std::string_view left, std::string_view right, bool markup) {
  check_text_size(left.size() + right.size());
  std::string joined;
  joined.reserve(left.size() + right.size());
  joined.append(left).append(right);
  return Text(std::move(joined), markup);
}

Value add_texts(const Text& left, const Text& right) {
  if (left.is_markup() == right.is_markup()) return join_texts(left.view(), right.view(), left.is_markup());
  if (left.is_markup()) return join_texts(left.view(), escape_html(right.view()), true);
  return join_texts(escape_html(left.view()), right.view(), true);
}

Value repeat_sequence(const Value& sequence, int64_t times) {
  if (const Text* text = sequence.text()) return Text(repeat(text->view(), times), text->is_markup());
  const List& list = *sequence.list();
  Items items;
  for (; times > 0 && !list.items.empty(); --times) {
    check_item_count(items.size() + list.items.size());
    items.insert(items.end(), list.items.begin(), list.items.end());
  }
  return Value(std::move(items), list.kind);
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  if (left.is_number() && right.is_number()) {
    if (left.is_float() || right.is_float() || op == Operator::kDivide ||
        (op == Operator::kPower && right.as_integer() < 0)) {
      return float_arithmetic(op, left.as_float(), right.as_float());
    }
    return integer_arithmetic(op, left.as_integer(), right.as_integer());
  }
  if (op == Operator::kAdd && left.text() != nullptr && right.text() != nullptr) {
    return add_texts(*left.text(), *right.text());
  }
  if (op == Operator::kAdd && are_alike_lists(left, right)) {
    Items items = left.list()->items;
    items.insert(items.end(), right.list()->items.begin(), right.list()->items.end());
    return Value(std::move(items), left.list()->kind);
  }
  if (op == Operator::kMultiply && (left.is_integer() || right.is_integer())) {
    const Value& sequence = left.is_integer() ? right : left;
    const int64_t times = (left.is_integer() ? left : right).as_integer();
    if (sequence.text() != nullptr || is_list_or_tuple(sequence)) return repeat_sequence(sequence, times);
  }
  if (op == Operator::kModulo && left.text() != nullptr) return format_percent(*left.text(), right);
  constexpr std::array kVerbs = {"add", "subtract", "multiply", "divide", "divide", "divide", "take the power of"};
  fail_operands(kVerbs[static_cast<size_t>(op)], left, right);
}

}  // namespace

Value apply(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::kConcatenate:
      return join_texts(to_text(left).view(), to_text(right).view(), false);
    case Operator::kEqual:
      return equal(left, right);
    case Operator::kNotEqual:
      return !equal(left, right);
    case Operator::kLess:
      return std::is_lt(compare(left, right));
    case Operator::kLessOrEqual:
      return std::is_lteq(compare(left, right));
    case Operator::kGreater:
      return std::is_gt(compare(left, right));
    case Operator::kGreaterOrEqual:
      return std::is_gteq(compare(left, right));
    case Operator::kIn:
      return contains(right, left);
    case Operator::kNotIn:
      return !contains(right, left);
    default:
      return arithmetic(op, left, right);
  }
}

bool equal(const Value& left, const Value& right) {
  spend_on_comparing(right);
  if (left.text() != nullptr) return right.text() != nullptr && left.text()->view() == right.text()->view();
  if (left.is_number()) return right.is_number() && std::is_eq(compare(left, right));
  if (const List* list = left.list()) {
    if (list == right.list()) return true;
    if (!right.is_list(list->kind) || list->kind == ListKind::kGenerator || list->kind == ListKind::kValues)
      return false;
    if (left.is_indexed()) return std::ranges::equal(list->items, right.list()->items, equal);
    // A dict's keys and items compare as sets.
    return left.length() == right.length() &&
           std::ranges::all_of(list->items, [&](const Value& item) { return contains(right, item); });
  }
  if (const Dict* dict = left.dict()) {
    return right.dict() != nullptr && left.length() == right.length() &&
           std::ranges::all_of(dict->entries, [&](const auto& entry) {
             const Value* other = right.dict()->find(entry.first);
             return other != nullptr && equal(entry.second, *other);
           });
  }
  if (left.object() != nullptr) return left.object() == right.object();
  return left.is_none() ? right.is_none() : right.is_undefined();
}

void sort_by_key(Entries& entries, bool descending) {
  std::ranges::stable_sort(entries, [descending](const auto& a, const auto& b) {
    const std::partial_ordering order = compare(a.first, b.first);
    if (order == std::partial_ordering::unordered) unsupported("sorting NaN");
    return descending ? std::is_gt(order) : std::is_lt(order);
  });
}

int64_t truncate(double number) {
  check_overflow(!(std::abs(number) < 0x1p63));
  return static_cast<int64_t>(number);
}

}  // namespace shardtune::text::jinja
