#include "export/merge_plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/quantity.h"
#include "export/expert_plans.h"
#include "export/score_head.h"
#include "export/tile_stream.h"
#include "export/vocabulary_tensors.h"
#include "model/architecture.h"

namespace shardtune::exporting {
namespace {

constexpr int64_t kHighestRank = int64_t{1} << 16;

using Shape = std::vector<int64_t>;

class Planner {
 public:
  Planner(const Source& base, const Source& adapter, const PeftConfig& config, std::string model_type)
      : base_(base), adapter_(adapter), config_(config), model_type_(std::move(model_type)) {}

  void apply(const Changes& changes, bool may_resize, TensorPlan& plan) const {
    if (const StoredTensor& stored = changes.whole ? changes.whole : changes.frozen) replace(stored, may_resize, plan);
    plan.start.is_trained = static_cast<bool>(changes.whole);
    const bool is_adapted = changes.a || changes.b || changes.magnitude || changes.bias_of_b || changes.token_rows;
    if (!is_adapted) return;
    const std::array<const StoredTensor*, 6> operands = {&plan.start,        &changes.a,         &changes.b,
                                                         &changes.magnitude, &changes.bias_of_b, &changes.token_rows};
    for (const StoredTensor* tensor : operands) {
      if (*tensor && !weights::float_type(tensor->info.type)) refuse_type(tensor->info);
    }
    if (plan.start.cols() > kLongestRow || plan.info.elements() == 0) refuse_size(plan.start);
    if (changes.token_rows) return replace_rows(changes, plan);
    plan.scale = config_.scale(changes.module);
    changes.bias_of_b ? add_bias(changes, plan) : add_low_rank(changes, plan);
  }

 private:
  void replace(const StoredTensor& stored, bool may_resize, TensorPlan& plan) const {
    if (may_resize && !plan.info.shape.empty()) plan.info.shape.front() = stored.rows();
    if (stored.info.shape != plan.info.shape) misfit(stored, plan);
    if (!weights::float_type(plan.info.type)) plan.info.type = stored.info.type;
    plan.start = stored;
  }

  void replace_rows(const Changes& changes, TensorPlan& plan) const {
    if (changes.a || changes.b || changes.magnitude) unused(changes.token_rows, "its module also has LoRA factors");
    const std::optional<Shape> rows = config_.token_rows(changes.module);
    if (!rows) unused(changes.token_rows, "`trainable_token_indices` does not list its module");
    const bool inside = std::ranges::all_of(*rows, [&](int64_t row) { return row >= 0 && row < plan.start.rows(); });
    if (!inside) {
      config_.settings().fail(
          "trainable_token_indices",
          fmt::format("goes beyond the {} of {}; if the vocabulary was grown, save the adapter again "
                      "with save_embedding_layers=True",
                      counted(plan.start.rows(), "row"), plan.info.name));
    }
    if (changes.token_rows.info.shape != Shape{std::ssize(*rows), plan.start.cols()}) misfit(changes.token_rows, plan);
    plan.replacement = changes.token_rows;
    plan.replaced_rows = *rows;
  }

  void add_bias(const Changes& changes, TensorPlan& plan) const {
    if (!config_.flag("lora_bias")) unused(changes.bias_of_b, "`lora_bias` is not true");
    if (changes.bias_of_b.info.shape != plan.info.shape) misfit(changes.bias_of_b, plan);
    plan.addend = changes.bias_of_b;
  }

  void add_low_rank(const Changes& changes, TensorPlan& plan) const {
    const auto& [a, b, magnitude] = std::tie(changes.a, changes.b, changes.magnitude);
    if (!a || !b) lacks(a ? "lora_B" : "lora_A", changes.module);
    if (!changes.is_parameter && !config_.targets(changes.module).value_or(true))
      unused(a, "the config does not target its module");
    if (plan.a) unused(a, fmt::format("{} is for the same weight", plan.a.info.name));
    if (magnitude && !config_.flag("use_dora")) unused(magnitude, "`use_dora` is not true");
    if (!magnitude && config_.flag("use_dora")) lacks("lora_magnitude_vector", changes.module);
    if (config_.flag("lora_bias") &&
        !adapter_.tensors.contains(b.info.name.substr(0, b.info.name.rfind('.')) + ".bias")) {
      lacks("lora_B.bias", changes.module);
    }

    const int64_t rank = config_.rank(changes.module);
    if (a.rows() != rank || b.cols() != rank) {
      throw InputError(
          "{}: {} has the shape {}{}, but `r` and `rank_pattern` give it the rank {}; use the "
          "adapter_config.json that was saved with it",
          adapter_.name, (a.rows() != rank ? a : b).info.name, (a.rows() != rank ? a : b).info.shape,
          changes.is_parameter && !changes.module.ends_with(".weight") ? " for each expert" : "", rank);
    }
    plan.transposed = is_transposed(changes, plan.start);
    const int64_t inputs = plan.transposed ? plan.start.rows() : plan.start.cols();
    const int64_t outputs = plan.transposed ? plan.start.cols() : plan.start.rows();
    if (a.cols() != inputs || a.info.shape.size() != plan.info.shape.size()) misfit(a, plan);
    if (b.rows() != outputs) misfit(b, plan);
    if (magnitude && magnitude.info.elements() != outputs) misfit(magnitude, plan);
    if (rank > kHighestRank || rank * plan.start.cols() > kLargestHeldFactor) refuse_size(plan.transposed ? b : a);
    plan.a = a;
    plan.b = b;
    plan.magnitude = magnitude;
  }

  // PEFT goes by each layer's class and overwrites `fan_in_fan_out` as it does, so the saved flag is only that of the
  // last layer. The classes that store [inputs, outputs] are GPT-2's and its relatives'.
  bool is_transposed(const Changes& changes, const StoredTensor& weight) const {
    constexpr std::array kFamilies = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"};
    constexpr std::array kModules = {"c_attn", "q_attn", "c_proj", "c_fc"};
    if (changes.transposed) return *changes.transposed;
    const std::string name = changes.module.substr(changes.module.rfind('.') + 1);
    const bool has_gpt2_name = std::ranges::count(kModules, name) > 0;
    if (std::ranges::count(kFamilies, model_type_) > 0) return has_gpt2_name;
    if (!config_.flag("fan_in_fan_out")) return false;
    if (weight.rows() != weight.cols()) return changes.a.cols() == weight.rows();
    return has_gpt2_name || !name.ends_with("_proj");
  }

  [[noreturn]] void misfit(const StoredTensor& tensor, const TensorPlan& plan) const {
    throw InputError(
        "{}: {} has the shape {}, which does not fit {} of {}, with {}; check that this is the adapter's "
        "base model",
        adapter_.name, tensor.info.name, tensor.info.shape, plan.info.name, base_.name, plan.start.info.shape);
  }
  [[noreturn]] void unused(const StoredTensor& tensor, std::string_view cause) const {
    throw InputError("{}: {} would be left unused, as {}; correct adapter_config.json", adapter_.name, tensor.info.name,
                     cause);
  }
  [[noreturn]] void lacks(std::string_view tensor, const std::string& module) const {
    throw InputError("{} has no {} for {}; save the adapter again, with its config", adapter_.name, tensor, module);
  }
  [[noreturn]] static void refuse_size(const StoredTensor& tensor) {
    throw InputError("{} has the shape {}, which no real model or adapter has; use another copy", tensor.info.name,
                     tensor.info.shape);
  }

  const Source& base_;
  const Source& adapter_;
  const PeftConfig& config_;
  std::string model_type_;
};

}  // namespace

MergePlan plan_merge(Source base, const Source& adapter, Json& config) {
  const PeftConfig peft(adapter.folder);
  const BaseNames names(config, base.tensors);
  const std::optional<std::string> head_type = take_score_head(adapter, peft, names, base, config);
  const VocabularyTensors vocabulary(config, base);
  auto [changes, stacks] = match_tensors(adapter, peft, base, names);
  vocabulary.share(changes, peft);

  std::map<std::string, TensorPlan> plans;
  for (const auto& [name, tensor] : base.tensors) plans[name] = {{name, tensor.info.type, tensor.info.shape}, tensor};
  if (head_type) plans.at(model::kScoreName).info.type = *head_type;
  const Planner planner(base, adapter, peft, names.model_type());
  for (const auto& [name, change] : changes)
    planner.apply(change, vocabulary.has_a_row_per_token(name), plans.at(name));
  const auto apply = [&](const Changes& own, TensorPlan& plan) { planner.apply(own, /*may_resize=*/false, plan); };
  plan_experts(stacks, names, adapter.name, apply, plans);
  if (peft.settings().has("trainable_token_indices") &&
      std::ranges::none_of(plans, [](const auto& entry) { return static_cast<bool>(entry.second.replacement); })) {
    peft.settings().fail("trainable_token_indices", "is set, but the adapter has no such rows; save it again");
  }

  MergePlan merge{.new_vocabulary = vocabulary.settle(plans, config)};
  for (auto& [name, plan] : plans) merge.tensors.push_back(std::move(plan));
  return merge;
}

}  // namespace shardtune::exporting
