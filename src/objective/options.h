#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "objective/reward_options.h"

namespace shardtune::objective {

enum class Loss {
  kAuto,
  kCrossEntropy,
  kDpo,
  kIpo,
  kHinge,
  kCpo,
  kSimPo,
  kOrpo,
  kKto,
  kGrpo,
  kDistill,
  kClassification,
  kRegression,
};

// The recipe's `objective` section.
struct ObjectiveOptions {
  enum class Average { kToken, kSample };
  enum class Reference { kAuto, kStart, kBase };
  enum class Error { kSquared, kAbsolute };
  enum class LossType { kDapo, kGrpo, kDrGrpo };
  enum class Ratio { kToken, kSequence };
  enum class Scaling { kGroup, kBatch, kNone };
  enum class Answers { kAuto, kData, kStudent };

  bool is_preference() const {
    return has_paired_reference() || name == Loss::kCpo || name == Loss::kSimPo || name == Loss::kOrpo;
  }
  bool has_head() const { return name == Loss::kClassification || name == Loss::kRegression; }

  // A pair's references can be computed before step 1. Those of texts that a step makes up cannot, so they take the
  // model with its adapters off, or else a second one.
  bool needs_reference() const { return has_paired_reference() || needs_second_reference(); }
  bool has_paired_reference() const { return name == Loss::kDpo || name == Loss::kIpo || name == Loss::kHinge; }
  bool needs_second_reference() const { return name == Loss::kKto || (name == Loss::kGrpo && resolved_beta() > 0); }

  // Whether it trains on the model's own completions of the data's prompts.
  bool samples() const { return name == Loss::kGrpo || (name == Loss::kDistill && answers == Answers::kStudent); }
  int64_t completions() const { return generations.value_or(name == Loss::kGrpo ? 8 : 1); }
  int64_t steps_per_round() const { return name == Loss::kGrpo ? updates : 1; }

  double chosen_weight() const { return nll_weight.value_or(name == Loss::kCpo || name == Loss::kOrpo ? 1 : 0); }
  double teacher_share() const { return teacher_weight.value_or(answers == Answers::kStudent ? 1 : 0.5); }
  double label_unit() const { return label_scale.value_or(1); }

  double resolved_beta() const {
    if (beta) return *beta;
    if (name == Loss::kGrpo) return 0;
    if (name == Loss::kDistill) return answers == Answers::kStudent ? 1 : 0;
    // SimPO's rewards are per token, and so need more than those that are sums over an answer.
    return name == Loss::kSimPo ? 2 : 0.1;
  }

  Loss name = Loss::kAuto;  // Until the data has been read.
  Average average = Average::kToken;
  std::optional<double> beta;
  double gamma = 0.5;
  double label_smoothing = 0;
  std::optional<double> nll_weight;
  double router_weight = 0;  // Of the experts' balancing loss.
  Reference reference = Reference::kAuto;
  Error error = Error::kSquared;
  std::optional<double> label_scale;  // What an output of 1 stands for while a regression head is trained.
  double desirable_weight = 1;
  double undesirable_weight = 1;

  std::optional<int64_t> generations;
  int64_t max_tokens = 512;
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  std::optional<int64_t> sampling_batch;  // Of a rank.

  RewardOptions rewards;
  int64_t updates = 1;
  LossType loss_type = LossType::kDapo;
  Ratio ratio = Ratio::kToken;
  Scaling scale_rewards = Scaling::kGroup;
  double epsilon = 0.2;
  std::optional<double> epsilon_high;
  bool mask_truncated = false;

  std::string teacher;
  std::string teacher_revision = "main";
  std::string teacher_adapter;
  std::optional<double> teacher_weight;
  Answers answers = Answers::kAuto;  // Until the data has been read.

  // These follow the data.
  bool is_multi_label = false;   // Each output of a classification is a class of its own.
  int64_t max_length = 1 << 20;  // At which KTO cuts a prompt with another's answer.
};

}  // namespace shardtune::objective
