#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "text/tokenizer/document.h"

namespace shardtune::text::tokenizer {

// A part of the pipeline, as the steps that change its `Subject` in turn.
template <typename Subject>
class Stage {
 public:
  using Step = std::function<void(Subject&)>;

  void add(Step step) { steps_.push_back(std::move(step)); }

  void operator()(Subject& subject) const {
    for (const Step& step : steps_) step(subject);
  }

 private:
  std::vector<Step> steps_;
};

// The components that `field` describes, in order: none if it is null, and those listed under `list_key` if it is a
// Sequence, to any depth.
inline std::vector<Field> components_of(const Field& field, std::string_view list_key) {
  if (field.is_null()) return {};
  if (field["type"].string() != "Sequence") return {field};
  std::vector<Field> components;
  for (const Field& item : field[list_key].items()) {
    for (Field& component : components_of(item, list_key)) components.push_back(std::move(component));
  }
  return components;
}

}  // namespace shardtune::text::tokenizer
