#include "text/jinja/renderer.h"

#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/loop.h"
#include "text/jinja/print.h"

namespace shardtune::text::jinja {
namespace {

enum class Flow { kOnward, kBreak, kContinue };

void refuse_private_name(std::string_view name) {
  if (name.starts_with('_')) fail("a namespace cannot have the attribute '", name, "'; name it without the underscore");
}

void assign(const Expression& target, Value value, Scope& scope) {
  if (target.kind == Expression::Kind::kVariable) {
    scope.set(target.name, std::move(value));
  } else if (target.kind == Expression::Kind::kAttribute) {
    const std::string& name = target.operands[0].name;
    const Value* owner = scope.find(name);
    auto* space = dynamic_cast<Namespace*>(owner != nullptr ? owner->object() : nullptr);
    if (space == nullptr) fail("cannot set an attribute of '", name, "', which is not a namespace()");
    refuse_private_name(target.name);
    set_entry(space->attributes.entries, Text::borrow(target.name), std::move(value));
  } else {
    Items parts = items_of(value);
    if (parts.size() != target.operands.size()) {
      fail("cannot unpack ", std::to_string(parts.size()), " values into ", std::to_string(target.operands.size()));
    }
    for (size_t i = 0; i < parts.size(); ++i) assign(target.operands[i], std::move(parts[i]), scope);
  }
}

class Renderer {
 public:
  // Namespaces and loops can come to hold one another. Emptying them all here frees such cycles.
  ~Renderer() {
    for (const auto& space : namespaces_) space->attributes.entries.clear();
    for (const auto& loop : open_loops_) loop->close();
  }

  std::string run(const Block& root, const Variables& variables) {
    Scope given;
    given.set("namespace", make_function("namespace", std::bind_front(&Renderer::make_namespace, this)));
    for (const auto& [name, value] : variables) given.set(name, value);
    Scope scope(&given);
    std::string out;
    execute(root, scope, out);
    return out;
  }

 private:
  Value evaluate(const Expression& expression, const Scope& scope) { return Evaluator(scope, depth_)(expression); }

  Value make_namespace(Arguments& arguments) {
    namespaces_.push_back(std::make_shared<Namespace>());
    namespaces_.back()->attributes.entries = entries_from(arguments);
    for (const auto& [name, value] : namespaces_.back()->attributes.entries) {
      if (const Text* text = name.text()) refuse_private_name(text->view());
    }
    return {namespaces_.back()};
  }

  Flow execute(const Block& block, Scope& scope, std::string& out) {
    for (const std::string_view name : block.hidden_names) scope.set(name, Undefined{Text::borrow(name)});
    for (const Statement& statement : block.statements) {
      try {
        const NestingGuard guard(depth_, kMaxRenderDepth);
        if (const Flow flow = execute(statement, scope, out); flow != Flow::kOnward) return flow;
      } catch (Error& error) {
        error.locate(statement.line);
        throw;
      }
    }
    return Flow::kOnward;
  }

  Flow execute(const Statement& statement, Scope& scope, std::string& out) {
    switch (statement.kind) {
      case Statement::Kind::kPrint:
        print(out, evaluate(statement.values[0], scope));
        break;
      case Statement::Kind::kSet:
        assign(statement.targets[0], evaluate(statement.values[0], scope), scope);
        break;
      case Statement::Kind::kMacro:
        scope.set(statement.name, define_macro(statement, scope));
        break;
      case Statement::Kind::kIf:
        return execute_if(statement, scope, out);
      case Statement::Kind::kFor:
        return execute_for(statement, scope, out);
      case Statement::Kind::kSetBlock:
      case Statement::Kind::kFilter:
        return execute_captured(statement, scope, out);
      case Statement::Kind::kWith:
        return execute_with(statement, scope, out);
      case Statement::Kind::kBreak:
        return Flow::kBreak;
      case Statement::Kind::kContinue:
        return Flow::kContinue;
    }
    return Flow::kOnward;
  }

  Flow execute_if(const Statement& statement, Scope& scope, std::string& out) {
    size_t branch = 0;
    while (branch < statement.values.size() && !evaluate(statement.values[branch], scope).truthy()) ++branch;
    return branch < statement.blocks.size() ? execute(statement.blocks[branch], scope, out) : Flow::kOnward;
  }

  const Value* next_item(const Statement& loop, Iterator& items, const Scope& scope) {
    while (const Value* item = items.next()) {
      spend_turn();
      if (loop.values.size() == 1) return item;
      Scope candidate(&scope);
      assign(loop.targets[0], *item, candidate);
      if (evaluate(loop.values[1], candidate).truthy()) return item;
    }
    return nullptr;
  }

  Flow execute_for(const Statement& statement, const Scope& scope, std::string& out) {
    Iterator items(evaluate(statement.values[0], scope));
    const auto loop = std::make_shared<Loop>([&] { return next_item(statement, items, scope); });
    open_loops_.push_back(loop);
    Scope turn(&scope);
    bool finished_a_turn = false;  // Jinja runs the else branch also if every turn was cut short.
    while (const Value* item = loop->advance()) {
      turn.set("loop", {loop});
      assign(statement.targets[0], *item, turn);
      const Flow flow = execute(statement.blocks[0], turn, out);
      turn.clear();
      if (flow == Flow::kBreak) break;
      finished_a_turn = finished_a_turn || flow == Flow::kOnward;
    }
    loop->close();
    open_loops_.pop_back();
    return finished_a_turn || statement.blocks.size() == 1 ? Flow::kOnward : execute(statement.blocks[1], turn, out);
  }

  Flow execute_captured(const Statement& statement, Scope& scope, std::string& out) {
    Scope inner(&scope);
    std::string captured;
    if (const Flow flow = execute(statement.blocks[0], inner, captured); flow != Flow::kOnward) return flow;
    const Value text = std::move(captured);
    const Value filtered = Evaluator(inner, depth_, &text)(statement.values[0]);
    if (statement.targets.empty()) {
      print(out, filtered.as_text());
    } else {
      assign(statement.targets[0], filtered, scope);
    }
    return Flow::kOnward;
  }

  Flow execute_with(const Statement& statement, const Scope& scope, std::string& out) {
    Scope inner(&scope);
    for (size_t i = 0; i < statement.targets.size(); ++i) {
      assign(statement.targets[i], evaluate(statement.values[i], scope), inner);
    }
    return execute(statement.blocks[0], inner, out);
  }

  Value define_macro(const Statement& macro, Scope& scope) {
    return make_function(macro.name, [this, &macro, handle = scope.handle()](Arguments& arguments) {
      const std::shared_ptr<const Scope*> home = handle.lock();
      if (!home) unsupported("calling a macro after the block that defined it has ended");
      return call_macro(macro, **home, arguments);
    });
  }

  Value call_macro(const Statement& macro, const Scope& home, Arguments& arguments) {
    spend_turn();
    Scope scope(&home);
    const size_t first_default = macro.targets.size() - macro.values.size();
    std::vector<size_t> defaulted;
    for (size_t i = 0; i < macro.targets.size(); ++i) {
      const std::string& name = macro.targets[i].name;
      const std::optional<Value> given = arguments.take_optional(name);
      if (!given && i >= first_default) defaulted.push_back(i);
      scope.set(name, given.value_or(Undefined{Text::borrow(name)}));
    }
    // A default may read any parameter that was given.
    for (const size_t i : defaulted) scope.set(macro.targets[i].name, evaluate(macro.values[i - first_default], scope));
    std::string out;
    execute(macro.blocks[0], scope, out);
    return out;
  }

  int depth_ = 0;
  Budget budget_;
  std::vector<std::shared_ptr<Namespace>> namespaces_;
  std::vector<std::shared_ptr<Loop>> open_loops_;
};

}  // namespace

std::string render(const Block& root, const Variables& variables) { return Renderer().run(root, variables); }

}  // namespace shardtune::text::jinja
