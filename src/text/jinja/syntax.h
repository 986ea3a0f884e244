#pragma once

#include <string>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

// A parsed template. Rendering only reads it, so threads can share it.
namespace shardtune::text::jinja {

struct Builtin;

struct Expression {
  enum class Kind {
    kConstant,         // `value`
    kString,           // `name` is the text
    kVariable,         // `name`
    kList,             // the items
    kTuple,            // the items
    kDict,             // key, value, key, value...
    kAttribute,        // owner; `name`
    kItem,             // owner, key
    kSlice,            // owner, start, stop, step
    kCall,             // callee, arguments...
    kFilter,           // subject, arguments...; `name` and `builtin`
    kTest,             // the same
    kNamedArgument,    // value; `name`
    kStarArgument,     // *value
    kTwoStarArgument,  // **value
    kNot,              // operand
    kSign,             // operand; `op` is kAdd or kSubtract
    kBinary,           // left, right; `op`
    kComparison,       // first, links...
    kLink,             // one more operand of a comparison; `op`
    kAnd,              // left, right
    kOr,               // left, right
    kConditional,      // result, condition, other result
    kBlockText,        // what the body of a set or filter block rendered
  };

  Kind kind = Kind::kConstant;
  int line = 0;
  std::vector<Expression> operands;  // As listed beside each kind.
  std::string name;
  Value value;
  Operator op = Operator::kAdd;
  const Builtin* builtin = nullptr;  // Null if there is none of that name.
  int height = 1;
};

struct Statement;

struct Block {
  std::vector<Statement> statements;
  // If the block is a scope: the names that are undefined in it until it sets them, whatever the caller passed.
  std::vector<std::string> hidden_names;
};

struct Statement {
  enum class Kind {
    kPrint,     // values: what to print, which for plain text is a string
    kIf,        // values: the conditions; blocks: one for each, then perhaps the else branch
    kFor,       // targets: one; values: the items, then perhaps a condition; blocks: the body, then perhaps else
    kSet,       // targets: one; values: one
    kSetBlock,  // targets: one; values: filters around kBlockText; blocks: the body
    kFilter,    // values: filters around kBlockText; blocks: the body
    kWith,      // targets and values in pairs; blocks: the body
    kMacro,     // `name`; targets: the parameters; values: the defaults of the last ones; blocks: the body
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kPrint;
  int line = 0;
  std::vector<Expression> targets;  // Variables, attributes of namespaces, or tuples of these.
  std::vector<Expression> values;
  std::vector<Block> blocks;
  std::string name;
};

}  // namespace shardtune::text::jinja
