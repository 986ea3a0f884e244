#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "text/jinja/builtins.h"
#include "text/jinja/error.h"

namespace shardtune::text::jinja {
namespace {

using Kind = Expression::Kind;

constexpr int kMaxBrackets = 64;
constexpr int kMaxHeight = 400;

// A long chain such as a + b + c... nests to the left without any recursion here, so heights are checked too.
void add_operand(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxHeight) fail("this expression is too long; split it up");
  parent.operands.push_back(std::move(operand));
}

Expression around(Expression operand, Expression parent) {
  add_operand(parent, std::move(operand));
  return parent;
}

std::optional<Value> named_constant(std::string_view name) {
  if (name == "true" || name == "True") return true;
  if (name == "false" || name == "False") return false;
  if (name == "none" || name == "None") return Value(nullptr);
  return std::nullopt;
}

template <typename Number>
Value read_number(const std::string& digits) {
  Number number = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc()) {
    unsupported("a number beyond 64 bits");
  }
  return number;
}

}  // namespace

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::take() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == TokenKind::kName || token.kind == TokenKind::kSymbol) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) fail_expecting("'" + std::string(word) + "'");
}

const Token& ExpressionParser::expect(TokenKind kind, std::string_view description) {
  if (peek().kind != kind) fail_expecting(description);
  return take();
}

void ExpressionParser::fail_expecting(std::string_view description) const {
  if (peek().kind == TokenKind::kString) fail("expected ", description, " but found a string");
  fail("expected ", description, " but found '", peek().text, "'");
}

Expression ExpressionParser::node(Kind kind) const { return {.kind = kind, .line = peek().line}; }

std::optional<Operator> ExpressionParser::accept_operator(Spellings spellings) {
  for (const auto& [spelling, op] : spellings) {
    if (accept(spelling)) return op;
  }
  return std::nullopt;
}

Expression ExpressionParser::comma_separated(Rule element) {
  Expression first = (this->*element)();
  if (!at(",")) return first;
  Expression result = around(std::move(first), node(Kind::kTuple));
  while (accept(",") && peek().kind != TokenKind::kTagEnd && !at(")") && !at("in")) {
    add_operand(result, (this->*element)());
  }
  return result;
}

// Steps to the next element of a list in brackets, or else over `closer`.
bool ExpressionParser::has_element(std::string_view closer, bool first) {
  if (!first && !at(closer) && !accept(",")) fail_expecting("',' or '" + std::string(closer) + "'");
  return !accept(closer);
}

Expression ExpressionParser::tuple() { return comma_separated(&ExpressionParser::expression); }

Expression ExpressionParser::tuple_before_if() { return comma_separated(&ExpressionParser::disjunction); }

Expression ExpressionParser::target() { return comma_separated(&ExpressionParser::single_target); }

Expression ExpressionParser::variable() {
  Expression result = node(Kind::kVariable);
  result.name = expect(TokenKind::kName, "a name").text;
  if (named_constant(result.name)) fail("cannot assign to ", result.name);
  return result;
}

Expression ExpressionParser::single_target() {
  const NestingGuard guard(depth_, kMaxBrackets);
  if (accept("(")) {
    Expression inner = target();
    expect(")");
    return inner;
  }
  Expression result = variable();
  if (!accept(".")) return result;
  result = around(std::move(result), node(Kind::kAttribute));
  result.name = expect(TokenKind::kName, "a name").text;
  return result;
}

Expression ExpressionParser::expression() {
  const NestingGuard guard(depth_, kMaxBrackets);
  Expression result = disjunction();
  while (accept("if")) {
    result = around(std::move(result), node(Kind::kConditional));
    add_operand(result, disjunction());
    add_operand(result, accept("else") ? expression() : node(Kind::kConstant));
  }
  return result;
}

Expression ExpressionParser::logical(Rule operand, std::string_view word, Kind kind) {
  Expression result = (this->*operand)();
  while (accept(word)) {
    result = around(std::move(result), node(kind));
    add_operand(result, (this->*operand)());
  }
  return result;
}

Expression ExpressionParser::disjunction() { return logical(&ExpressionParser::conjunction, "or", Kind::kOr); }

Expression ExpressionParser::conjunction() { return logical(&ExpressionParser::negation, "and", Kind::kAnd); }

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const NestingGuard guard(depth_, kMaxBrackets);
  Expression result = node(Kind::kNot);
  return around(negation(), std::move(result));
}

Expression ExpressionParser::comparison() {
  Expression result = node(Kind::kComparison);
  add_operand(result, sum());
  while (true) {
    const bool negated = at("in", 1) && accept("not");
    const std::optional<Operator> op = accept_operator({{"==", Operator::kEqual},
                                                        {"!=", Operator::kNotEqual},
                                                        {"<", Operator::kLess},
                                                        {"<=", Operator::kLessOrEqual},
                                                        {">", Operator::kGreater},
                                                        {">=", Operator::kGreaterOrEqual},
                                                        {"in", negated ? Operator::kNotIn : Operator::kIn}});
    if (!op) break;
    Expression link = node(Kind::kLink);
    link.op = *op;
    add_operand(result, around(sum(), std::move(link)));
  }
  return std::move(result.operands.size() == 1 ? result.operands[0] : result);
}

Expression ExpressionParser::binary(Rule operand, Spellings spellings) {
  Expression result = (this->*operand)();
  while (const std::optional<Operator> op = accept_operator(spellings)) {
    result = around(std::move(result), node(Kind::kBinary));
    result.op = *op;
    add_operand(result, (this->*operand)());
  }
  return result;
}

Expression ExpressionParser::sum() {
  return binary(&ExpressionParser::concatenation, {{"+", Operator::kAdd}, {"-", Operator::kSubtract}});
}

Expression ExpressionParser::concatenation() {
  return binary(&ExpressionParser::product, {{"~", Operator::kConcatenate}});
}

Expression ExpressionParser::product() {
  return binary(
      &ExpressionParser::power,
      {{"*", Operator::kMultiply}, {"/", Operator::kDivide}, {"//", Operator::kFloorDivide}, {"%", Operator::kModulo}});
}

// Unlike in Python, powers group to the left and bind less tightly than a sign.
Expression ExpressionParser::power() { return binary(&ExpressionParser::filtered, {{"**", Operator::kPower}}); }

Expression ExpressionParser::filtered() {
  Expression result = signed_operand();
  while (true) {
    if (accept("|")) {
      result = filter(std::move(result));
    } else if (accept("is")) {
      result = test(std::move(result));
    } else {
      return result;
    }
  }
}

Expression ExpressionParser::signed_operand() {
  const std::optional<Operator> op = accept_operator({{"+", Operator::kAdd}, {"-", Operator::kSubtract}});
  if (!op) return postfix(primary());
  const NestingGuard guard(depth_, kMaxBrackets);
  Expression result = node(Kind::kSign);
  result.op = *op;
  return around(signed_operand(), std::move(result));
}

Expression ExpressionParser::filter(Expression subject) {
  Expression result = around(std::move(subject), node(Kind::kFilter));
  result.name = expect(TokenKind::kName, "the name of a filter").text;
  result.builtin = find_filter(result.name);
  if (accept("(")) add_arguments(result);
  return result;
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  Expression result = around(std::move(subject), node(Kind::kTest));
  result.name = expect(TokenKind::kName, "the name of a test").text;
  result.builtin = find_builtin(tests(), result.name);
  // One argument may follow with no brackets, as in `n is divisibleby 3`.
  const bool at_operand = peek().kind == TokenKind::kSymbol
                              ? at("[") || at("{")
                              : peek().kind != TokenKind::kTagEnd && !at("else") && !at("or") && !at("and");
  if (accept("(")) {
    add_arguments(result);
  } else if (at_operand) {
    add_operand(result, postfix(primary()));
  }
  if (negated) return around(std::move(result), node(Kind::kNot));
  return result;
}

void ExpressionParser::add_arguments(Expression& call) {
  bool after_named = false;
  for (bool first = true; has_element(")", first); first = false) {
    Expression argument = node(Kind::kNamedArgument);
    if (at("*") || at("**")) {
      argument.kind = take().text == "*" ? Kind::kStarArgument : Kind::kTwoStarArgument;
    } else if (peek().kind == TokenKind::kName && at("=", 1)) {
      argument.name = take().text;
      take();
    } else {
      if (after_named) fail("an argument with no name follows one with a name");
      add_operand(call, expression());
      continue;
    }
    after_named = true;
    add_operand(call, around(expression(), std::move(argument)));
  }
}

Expression ExpressionParser::postfix(Expression owner) {
  while (true) {
    if (accept("[")) {
      owner = subscript(std::move(owner));
    } else if (accept("(")) {
      owner = around(std::move(owner), node(Kind::kCall));
      add_arguments(owner);
    } else if (!accept(".")) {
      return owner;
    } else if (peek().kind == TokenKind::kInteger) {
      owner = around(std::move(owner), node(Kind::kItem));
      add_operand(owner, number());
    } else {
      owner = around(std::move(owner), node(Kind::kAttribute));
      owner.name = expect(TokenKind::kName, "the name of an attribute").text;
    }
  }
}

Expression ExpressionParser::subscript(Expression owner) {
  Expression result = around(std::move(owner), node(Kind::kItem));
  Expression none = node(Kind::kConstant);
  none.value = nullptr;
  add_operand(result, at(":") ? none : expression());
  if (at(":")) {
    result.kind = Kind::kSlice;
    for (int part = 0; part < 2; ++part) add_operand(result, accept(":") && !at(":") && !at("]") ? expression() : none);
  }
  expect("]");
  return result;
}

Expression ExpressionParser::number() {
  Expression result = node(Kind::kConstant);
  const Token& token = take();
  result.value = token.kind == TokenKind::kInteger ? read_number<int64_t>(token.text) : read_number<double>(token.text);
  return result;
}

Expression ExpressionParser::primary() {
  if (peek().kind == TokenKind::kInteger || peek().kind == TokenKind::kFloat) return number();
  Expression result = node(Kind::kConstant);
  if (peek().kind == TokenKind::kString) {
    result.kind = Kind::kString;
    while (peek().kind == TokenKind::kString) result.name += take().text;
  } else if (peek().kind == TokenKind::kName) {
    const std::optional<Value> constant = named_constant(peek().text);
    if (!constant) return variable();
    take();
    result.value = *constant;
  } else if (accept("(")) {
    result = at(")") ? node(Kind::kTuple) : tuple();
    expect(")");
  } else if (accept("[")) {
    result.kind = Kind::kList;
    while (has_element("]", result.operands.empty())) add_operand(result, expression());
  } else if (accept("{")) {
    result.kind = Kind::kDict;
    while (has_element("}", result.operands.empty())) {
      add_operand(result, expression());
      expect(":");
      add_operand(result, expression());
    }
  } else {
    fail_expecting("an expression");
  }
  return result;
}

}  // namespace shardtune::text::jinja
