#include "model/stored_form.h"

#include <numeric>

#include "model/adapter.h"

namespace shardtune::model {

StoredForm StoredForm::in_adapter(const unit::Parameter& parameter) {
  const std::vector<int64_t>& shape = parameter.shape;
  if (shape.size() == 3 && parameter.name.ends_with(kFactorA))
    return {{parameter.name}, {shape[0] * shape[1], shape[2]}};
  if (shape.size() == 3 && parameter.name.ends_with(kFactorB))
    return {{parameter.name}, {shape[1], shape[2] * shape[0]}, shape[0]};
  return as_it_is(parameter);
}

std::optional<StoredForm> StoredForm::find(const Config& config, const std::string& name,
                                           const std::vector<int64_t>& shape, const Module* stack,
                                           const std::function<bool(const std::string&)>& is_there) {
  for (const std::string& spelling : config.spellings(name)) {
    if (is_there(spelling)) return StoredForm{{spelling}, shape};
    if (stack == nullptr || stack->stored_apart.empty()) continue;
    const std::string parent = spelling.substr(0, spelling.rfind('.'));
    const auto piece = [&](int64_t expert, const std::string& module) {
      return fmt::format("{}.{}.{}.weight", parent, expert, module);
    };
    if (!is_there(piece(0, stack->stored_apart.front()))) continue;
    StoredForm form{.shape = {stack->outputs() / std::ssize(stack->stored_apart), stack->inputs()}};
    for (int64_t expert = 0; expert < shape.front(); ++expert) {
      for (const std::string& module : stack->stored_apart) form.names.push_back(piece(expert, module));
    }
    return form;
  }
  return std::nullopt;
}

int64_t StoredForm::piece_elements() const {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

}  // namespace shardtune::model
