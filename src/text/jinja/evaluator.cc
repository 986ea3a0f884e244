#include "text/jinja/evaluator.h"

#include <span>

#include "text/jinja/access.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/error.h"

namespace shardtune::text::jinja {
namespace {

using Kind = Expression::Kind;

Value with_sign(Operator sign, const Value& number) {
  if (number.is_float()) return sign == Operator::kSubtract ? -number.as_float() : number.as_float();
  return apply(sign, int64_t{0}, number.as_integer());
}

const Builtin& builtin_of(const Expression& expression) {
  if (expression.builtin != nullptr) return *expression.builtin;
  return expression.kind == Kind::kFilter ? filter_named(expression.name) : test_named(expression.name);
}

}  // namespace

Value Evaluator::operator()(const Expression& expression) const {
  try {
    const NestingGuard guard(depth_, kMaxRenderDepth);
    Value value = compute(expression);
    // Whatever takes it may well read all of it.
    spend_bytes(1 + (value.text() != nullptr ? value.text()->view().size() : 0));
    return value;
  } catch (Error& error) {
    error.locate(expression.line);
    throw;
  }
}

Value Evaluator::compute(const Expression& expression) const {
  const auto operand = [&](size_t index) { return (*this)(expression.operands[index]); };
  switch (expression.kind) {
    case Kind::kConstant:
      return expression.value;
    case Kind::kString:
      return Text::borrow(expression.name);
    case Kind::kVariable:
      return variable(expression.name);
    case Kind::kList:
      return sequence(expression, ListKind::kList);
    case Kind::kTuple:
      return sequence(expression, ListKind::kTuple);
    case Kind::kDict:
      return dict(expression);
    case Kind::kAttribute:
      return get_attribute(operand(0), Text::borrow(expression.name));
    case Kind::kItem: {
      const Value owner = operand(0);
      return get_item(owner, operand(1));
    }
    case Kind::kSlice:
      return slice(expression);
    case Kind::kCall:
      return call(expression);
    case Kind::kFilter:
    case Kind::kTest: {
      const Value subject = operand(0);
      return builtin_of(expression)(subject, arguments_of(expression));
    }
    case Kind::kNamedArgument:
    case Kind::kStarArgument:
    case Kind::kTwoStarArgument:
    case Kind::kLink:
      return operand(0);
    case Kind::kNot:
      return !operand(0).truthy();
    case Kind::kSign:
      return with_sign(expression.op, operand(0));
    case Kind::kBinary: {
      const Value left = operand(0);
      return apply(expression.op, left, operand(1));
    }
    case Kind::kComparison:
      return comparison(expression);
    case Kind::kAnd:
    case Kind::kOr: {
      Value left = operand(0);
      return left.truthy() == (expression.kind == Kind::kOr) ? std::move(left) : operand(1);
    }
    case Kind::kConditional:
      return operand(operand(1).truthy() ? 0 : 2);
    case Kind::kBlockText:
      break;
  }
  return *block_text_;
}

Value Evaluator::variable(const std::string& name) const {
  if (const Value* value = scope_.find(name)) return *value;
  return find_global(name).value_or(Undefined{Text::borrow(name)});
}

Value Evaluator::sequence(const Expression& expression, ListKind kind) const {
  Items items;
  items.reserve(expression.operands.size());
  for (const Expression& item : expression.operands) items.push_back((*this)(item));
  return Value(std::move(items), kind);
}

Value Evaluator::dict(const Expression& expression) const {
  Entries entries;
  for (size_t i = 0; i < expression.operands.size(); i += 2) {
    Value key = (*this)(expression.operands[i]);
    set_entry(entries, std::move(key), (*this)(expression.operands[i + 1]));
  }
  return Value(std::move(entries));
}

Value Evaluator::slice(const Expression& expression) const {
  const Value owner = (*this)(expression.operands[0]);
  const Value start = (*this)(expression.operands[1]);
  const Value stop = (*this)(expression.operands[2]);
  return get_slice(owner, start, stop, (*this)(expression.operands[3]));
}

Value Evaluator::comparison(const Expression& expression) const {
  Value left = (*this)(expression.operands[0]);
  for (const Expression& link : std::span(expression.operands).subspan(1)) {
    Value right = (*this)(link.operands[0]);
    if (!apply(link.op, left, right).truthy()) return false;
    left = std::move(right);
  }
  return true;
}

Value Evaluator::call(const Expression& expression) const {
  const Value callee = (*this)(expression.operands[0]);
  callee.require_defined();
  if (callee.object() == nullptr) fail("cannot call ", callee.type_name());
  Arguments arguments = arguments_of(expression);
  return callee.object()->call(arguments);
}

Arguments Evaluator::arguments_of(const Expression& call) const {
  Arguments arguments;
  for (const Expression& argument : std::span(call.operands).subspan(1)) {
    Value value = (*this)(argument);
    if (argument.kind == Kind::kNamedArgument) {
      arguments.add(Text::borrow(argument.name), std::move(value));
    } else if (argument.kind == Kind::kStarArgument) {
      for (Value& item : items_of(value)) arguments.add(std::move(item));
    } else if (argument.kind == Kind::kTwoStarArgument) {
      for (const auto& [name, item] : value.as_dict().entries) arguments.add(name.as_text(), item);
    } else {
      arguments.add(std::move(value));
    }
  }
  return arguments;
}

}  // namespace shardtune::text::jinja
