#include "model/prefix_sharing.h"

#include "model/blocks/rope_table.h"

namespace shardtune::model {

std::optional<std::string> why_no_shared_prefixes(const Architecture& model, int64_t longest_text,
                                                  bool balances_experts) {
  if (model.adapter && model.adapter->dropout > 0) return "each sample draws its own dropout (lora.dropout)";
  if (model.config.attention_dropout > 0) return "each sample draws its own dropout (the model's attention_dropout)";
  if (model.neftune > 0) return "each sample draws its own noise (train.neftune)";
  if (balances_experts && model.config.has_experts())
    return "the experts' balancing loss counts every token of every sample (objective.router_weight)";
  for (const Rope* rope : model.config.ropes()) {
    if (rope->long_from > 0 && longest_text >= rope->long_from)
      return fmt::format("the model's LongRoPE gives all of a sample other angles once it has {} tokens",
                         rope->long_from);
  }
  return std::nullopt;
}

}  // namespace shardtune::model
