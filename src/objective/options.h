#pragma once

#include <optional>

namespace shardtune::objective {

enum class Loss { kAuto, kCrossEntropy, kDpo, kIpo, kHinge, kCpo, kSimPo, kClassification, kRegression };

// The recipe's `objective` section.
struct ObjectiveOptions {
  enum class Average { kToken, kSample };
  enum class Reference { kAuto, kStart, kBase };
  enum class Error { kSquared, kAbsolute };

  bool needs_reference() const { return name == Loss::kDpo || name == Loss::kIpo || name == Loss::kHinge; }
  bool is_preference() const { return needs_reference() || name == Loss::kCpo || name == Loss::kSimPo; }
  bool has_head() const { return name == Loss::kClassification || name == Loss::kRegression; }
  double chosen_weight() const { return nll_weight.value_or(name == Loss::kCpo ? 1 : 0); }
  // SimPO's rewards are per token, and so need more than those that are sums over an answer.
  double reward_scale() const { return beta.value_or(name == Loss::kSimPo ? 2 : 0.1); }
  double label_unit() const { return label_scale.value_or(1); }

  Loss name = Loss::kAuto;  // Until the data has been read.
  Average average = Average::kToken;
  std::optional<double> beta;
  double gamma = 0.5;
  double label_smoothing = 0;
  std::optional<double> nll_weight;
  double router_weight = 0;  // Of the experts' balancing loss.
  Reference reference = Reference::kAuto;
  Error error = Error::kSquared;
  bool is_multi_label = false;        // Follows the data: each output of a classification is a class of its own.
  std::optional<double> label_scale;  // What an output of 1 stands for while a regression head is trained.
};

}  // namespace shardtune::objective
