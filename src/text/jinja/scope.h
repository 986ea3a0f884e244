#pragma once

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace shardtune::text::jinja {

using Variables = std::vector<std::pair<std::string_view, Value>>;

// The variables of the template, of one turn of a loop or of one call of a macro. Setting one never reaches an
// outer scope.
class Scope {
 public:
  explicit Scope(const Scope* outer = nullptr) : outer_(outer) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  const Value* find(std::string_view name) const {
    for (const auto& [candidate, value] : variables_) {
      if (candidate == name) return &value;
    }
    return outer_ == nullptr ? nullptr : outer_->find(name);
  }

  void set(std::string_view name, Value value) {
    for (auto& variable : variables_) {
      if (variable.first != name) continue;
      variable.second = std::move(value);
      return;
    }
    variables_.emplace_back(name, std::move(value));
  }

  void clear() { variables_.clear(); }

  // Expires with the scope, which a macro that was defined in it may outlive.
  std::weak_ptr<const Scope*> handle() {
    if (!handle_) handle_ = std::make_shared<const Scope*>(this);
    return handle_;
  }

 private:
  const Scope* outer_;
  Variables variables_;
  std::shared_ptr<const Scope*> handle_;
};

// What `namespace()` makes: the one kind of value that a template can change.
class Namespace : public Object {
 public:
  std::string_view type_name() const override { return "namespace"; }

  std::optional<Value> attribute(std::string_view name) override {
    const Value* value = attributes.find_name(name);
    return value != nullptr ? std::optional(*value) : std::nullopt;
  }

  Dict attributes;
};

}  // namespace shardtune::text::jinja
