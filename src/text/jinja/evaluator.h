#pragma once

#include "text/jinja/arguments.h"
#include "text/jinja/scope.h"
#include "text/jinja/syntax.h"

namespace shardtune::text::jinja {

// Statements and expressions share one count of how deeply they are nested, through macro calls too.
constexpr int kMaxRenderDepth = 1000;

// Computes expressions in one scope.
class Evaluator {
 public:
  // `block_text` is the rendered body of the set or filter block that the expression belongs to, if any.
  Evaluator(const Scope& scope, int& depth, const Value* block_text = nullptr)
      : scope_(scope), depth_(depth), block_text_(block_text) {}

  Value operator()(const Expression& expression) const;

 private:
  Value compute(const Expression& expression) const;
  Value variable(const std::string& name) const;
  Value sequence(const Expression& expression, ListKind kind) const;
  Value dict(const Expression& expression) const;
  Value slice(const Expression& expression) const;
  Value comparison(const Expression& expression) const;
  Value call(const Expression& expression) const;
  Arguments arguments_of(const Expression& call) const;

  const Scope& scope_;
  int& depth_;
  const Value* block_text_;
};

}  // namespace shardtune::text::jinja
