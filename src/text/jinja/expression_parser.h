#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace shardtune::text::jinja {

// Reads tokens, and from them Jinja's expressions. Its errors carry no line: that is the line of `peek()`.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& peek(size_t ahead = 0) const;
  const Token& take();
  bool at(std::string_view word, size_t ahead = 0) const;  // A name or a symbol.
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const Token& expect(TokenKind kind, std::string_view description);

  Expression expression();
  Expression tuple();                     // An expression, or several with commas between them.
  Expression tuple_before_if();           // The same, where an `if` after it belongs to the statement.
  Expression variable();                  // A name that can be assigned to.
  Expression target();                    // What is assigned to.
  Expression filter(Expression subject);  // One filter, after its bar.

 private:
  using Rule = Expression (ExpressionParser::*)();
  using Spellings = std::initializer_list<std::pair<std::string_view, Operator>>;

  [[noreturn]] void fail_expecting(std::string_view description) const;
  Expression node(Expression::Kind kind) const;
  std::optional<Operator> accept_operator(Spellings spellings);
  Expression comma_separated(Rule element);
  Expression binary(Rule operand, Spellings spellings);
  Expression logical(Rule operand, std::string_view word, Expression::Kind kind);
  bool has_element(std::string_view closer, bool first);
  void add_arguments(Expression& call);

  // From the loosest binding to the tightest.
  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression filtered();
  Expression signed_operand();
  Expression postfix(Expression owner);
  Expression primary();

  Expression single_target();
  Expression test(Expression subject);
  Expression subscript(Expression owner);
  Expression number();

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace shardtune::text::jinja
