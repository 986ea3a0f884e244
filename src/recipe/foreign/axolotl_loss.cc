// Axolotl's `rl` and the keys that go with it.
#include "recipe/foreign/axolotl.h"
#include "recipe/foreign/grpo_keys.h"
#include "recipe/foreign/trainer.h"

namespace shardtune::recipe::foreign {
namespace {

// The first of these that is set wins.
void translate_axolotl_beta(Translation& keys, const std::string& usual) {
  Value* winner = nullptr;
  for (const char* path : {"trl.beta", "dpo_beta", "rl_beta", "orpo_alpha"}) {
    Value& value = keys(path).no_effect("it is not set, or another key gives beta");
    if (winner == nullptr && value.is_set()) winner = &value;
  }
  (winner != nullptr ? *winner : keys("rl_beta").or_else(usual)).to("objective.beta");
}

void translate_axolotl_dpo(Translation& keys, const Value& method) {
  keys("dpo_label_smoothing").to("objective.label_smoothing");
  keys("rpo_alpha").to("objective.nll_weight");
  Value& loss = keys("dpo_loss_type");
  if (!loss.is_set() || !method.is("dpo")) return;
  const Texts names = loss.texts();
  if (names.size() == 1 && (names[0] == "sigmoid" || names[0] == "hinge" || names[0] == "ipo")) {
    loss.to("objective.name", names[0] == "sigmoid" ? "dpo" : names[0]);
  } else {
    loss.refuse("choose one of sigmoid, hinge and ipo", "objective.name");
  }
}

void translate_axolotl_kto(Translation& keys, Value& method) {
  note_kto_estimate(method);
  for (const std::string name : {"desirable_weight", "undesirable_weight"}) {
    Value& weight = keys("kto_" + name);
    weight.to("objective." + name, weight.is_off() ? "1" : weight.text());  // Axolotl takes 0 for unset.
  }
}

}  // namespace

AxolotlRows translate_axolotl_loss(Translation& keys) {
  Value& method = keys("rl");
  if (!method.is_set()) {
    method.to("objective.name", "cross_entropy");
    return AxolotlRows::kAnswers;
  }
  method.to("objective.name",
            {{"dpo", "dpo"}, {"ipo", "ipo"}, {"simpo", "simpo"}, {"orpo", "orpo"}, {"kto", "kto"}, {"grpo", "grpo"}});
  translate_axolotl_beta(keys, method.is("grpo") ? "0" : "0.1");
  if (method.is("grpo")) {
    translate_grpo(keys, "trl.");
    if (Value& most = keys("trl.max_completion_length"); !most.is_set())
      most.differs("a completion has at most objective.max_tokens tokens").yields_to("objective.max_tokens");
    return AxolotlRows::kPrompts;
  }
  if (method.is("kto")) {
    translate_axolotl_kto(keys, method);
    return AxolotlRows::kUnpaired;
  }
  if (method.is("simpo")) {
    keys("simpo_gamma").or_else("0.5").to("objective.gamma");
    keys("cpo_alpha").or_else("1").to("objective.nll_weight");
  } else if (!method.is("orpo")) {
    translate_axolotl_dpo(keys, method);
  }
  return AxolotlRows::kPairs;
}

}  // namespace shardtune::recipe::foreign
