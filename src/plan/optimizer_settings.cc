#include "plan/optimizer_settings.h"

#include "base/error.h"
#include "base/spelling.h"
#include "optim/optimizer.h"
#include "unit/name_pattern.h"

namespace shardtune::planning {
namespace {

// A tensor also goes by its name without PEFT's prefix, and a tied embedding by the head's.
bool is_meant(const std::string& pattern, const unit::Parameter& parameter, const model::Architecture& model) {
  const size_t prefix = model::is_of_adapter(parameter) ? std::string_view(model::kPeftPrefix).size() : 0;
  const std::string own = parameter.name.substr(prefix);
  return unit::name_matches(parameter.name, pattern) || unit::name_matches(own, pattern) ||
         (model.has_tied_head() && own == model.config.embedding_module() + ".weight" &&
          unit::name_matches(model::kHeadName, pattern));
}

}  // namespace

void check_optimizer(const optim::OptimizerOptions& optimizer) {
  if (optimizer.second_lr.has_value() == optimizer.second_lr_for.empty()) {
    throw InputError(
        "optimizer.second_lr and optimizer.second_lr_for go together; give both, as in optimizer.second_lr=1e-5 "
        "optimizer.second_lr_for=embed_tokens");
  }
  if (optimizer.second_lr && optimizer.lr == 0) {
    throw InputError(
        "optimizer.second_lr follows the schedule of optimizer.lr, which is 0; raise it, and use train.freeze for what "
        "is not to change");
  }
  if (optimizer.name == optim::Optimizer::kSgd && optimizer.is_nesterov() && optimizer.momentum == 0) {
    throw InputError("optimizer.nesterov needs momentum; raise optimizer.momentum, or leave it out");
  }
}

void note_idle_optimizer_keys(const optim::OptimizerOptions& given, std::vector<std::string>& notes) {
  const optim::OptimizerOptions usual;
  const bool sgd = given.name == optim::Optimizer::kSgd;
  const bool muon = given.name == optim::Optimizer::kMuon;
  const auto note_if = [&](bool is_idle, const char* key, const char* when) {
    if (is_idle) notes.push_back(fmt::format("optimizer.{} has no effect {}", key, when));
  };
  if (!sgd && !muon) {
    note_if(given.momentum_factor() != usual.momentum_factor(), "momentum", "without optimizer.name=sgd or muon");
    note_if(given.is_nesterov(), "nesterov", "without optimizer.name=sgd or muon");
  }
  note_if(sgd && (given.beta1 != usual.beta1 || given.beta2 != usual.beta2), "betas", "with optimizer.name=sgd");
  note_if(sgd && given.eps != usual.eps, "eps", "with optimizer.name=sgd");
  note_if(!muon && given.adjust_lr != usual.adjust_lr, "adjust_lr", "without optimizer.name=muon");
}

int64_t trained_state_bytes(const optim::OptimizerOptions& optimizer, const model::Architecture& model) {
  int64_t matrices = 0;
  for (const unit::Unit& unit : model.units) {
    for (const unit::Parameter& parameter : unit.parameters)
      matrices += parameter.trained && parameter.is_hidden_matrix ? parameter.size() : 0;
  }
  const int64_t trained = model.trained_parameter_count();
  int64_t words = trained;
  for (const shard::StateVector& vector : optim::optimizer_state(optimizer)) {
    const int64_t count = (vector.is_kept_for(/*whole_matrix=*/true) ? matrices : 0) +
                          (vector.is_kept_for(/*whole_matrix=*/false) ? trained - matrices : 0);
    words += shard::in_code(vector.code, {0, count}).count;
  }
  return words * bytes_of(ops::DType::kF32);
}

std::vector<std::string> second_rate_tensors(const optim::OptimizerOptions& optimizer,
                                             const model::Architecture& model) {
  std::vector<std::string> meant;
  for (const std::string& pattern : optimizer.second_lr_for) {
    const size_t before = meant.size();
    std::vector<std::string> trained;
    for (const unit::Unit& unit : model.units) {
      for (const unit::Parameter& parameter : unit.parameters) {
        if (!parameter.trained) continue;
        trained.push_back(parameter.name);
        if (is_meant(pattern, parameter, model)) meant.push_back(parameter.name);
      }
    }
    if (meant.size() > before) continue;
    throw InputError("optimizer.second_lr_for: \"{}\" matches no trained tensor; use a part of a name such as {}",
                     pattern, nearest_word(pattern, trained));
  }
  return meant;
}

}  // namespace shardtune::planning
