#include "recipe/key_tables.h"

namespace shardtune::recipe {
namespace {

using model::LoraOptions;

double automatic_alpha(const Recipe& recipe) { return 2 * static_cast<double>(recipe.lora.rank); }

}  // namespace

std::vector<Key> model_keys() {
  return {
      key("lora.rank", in(&LoraOptions::rank), "The adapters' rank. 0 trains all weights instead.").known_as({"r"}),
      key("lora.alpha", in(&LoraOptions::alpha), "An adapter's output is scaled by alpha / rank. auto is 2 x rank.")
          .derived(automatic_alpha),
      fixed("lora.dropout", {"0"}, "Dropout on the adapters' input."),
      key("lora.targets", in(&LoraOptions::targets),
          "The modules that get adapters, as in [q_proj,v_proj]. all-linear is every linear layer but the head.")
          .unset_by("all-linear")
          .known_as({"target_modules"}),
      fixed("lora.dora", {"false"}, "Whether to train magnitudes apart from directions (DoRA)."),
      key("lora.init", in(&LoraOptions::init),
          "A PEFT folder to start from. Its rank, alpha and targets replace the recipe's.")
          .unset_by("none"),
  };
}

}  // namespace shardtune::recipe
