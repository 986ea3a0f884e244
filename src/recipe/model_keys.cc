#include "recipe/key_tables.h"

namespace shardtune::recipe {
namespace {

using model::LoraOptions;
using model::TuningOptions;

double automatic_alpha(const Recipe& recipe) { return 2 * static_cast<double>(recipe.lora.rank); }

// As a list, that word would be written in brackets.
KeyBuilder or_none(Key key) {
  key.get = [get = key.get](const Recipe& recipe) {
    Setting setting = get(recipe);
    return setting == Setting(std::vector<std::string>{"none"}) ? Setting("none") : setting;
  };
  return KeyBuilder(std::move(key));
}

}  // namespace

std::vector<Key> model_keys() {
  return {
      key("data.added_tokens", in(&TuningOptions::added_tokens),
          "Texts to add to the tokenizer as one token each. The embedding and the head grow, and are trained in full.")
          .unset_by("none"),
      key("train.freeze", in(&TuningOptions::freeze),
          "Parts of the names of modules that are not trained, as in [embed_tokens,layers.0], or patterns with *.")
          .unset_by("none"),
      key("train.neftune", in(&TuningOptions::neftune),
          "NEFTune's alpha: how much noise training adds to the embeddings. 0 is off, and 5 to 15 usual.")
          .known_as({"neftune_noise_alpha"}),
      key("lora.rank", in(&LoraOptions::rank), "The adapters' rank. 0 trains all weights instead.").known_as({"r"}),
      key("lora.alpha", in(&LoraOptions::alpha), "An adapter's output is scaled by alpha / rank. auto is 2 x rank.")
          .derived(automatic_alpha),
      key("lora.rslora", in(&LoraOptions::rslora), "Whether to scale by alpha / sqrt(rank) instead (rsLoRA).")
          .known_as({"use_rslora"}),
      key("lora.dropout", in(&LoraOptions::dropout), "The share of each adapter's input that is dropped in training.")
          .below(1)
          .known_as({"lora_dropout"}),
      key("lora.targets", in(&LoraOptions::targets),
          "The modules that get adapters, as in [q_proj,v_proj]. all-linear is every linear layer but the head.")
          .unset_by("all-linear")
          .known_as({"target_modules"}),
      key("lora.dora", in(&LoraOptions::dora), "Whether to train magnitudes apart from directions (DoRA).")
          .known_as({"use_dora"}),
      key("lora.modules_to_save", in(&LoraOptions::modules_to_save),
          "The modules to train in full beside the adapters, as in [embed_tokens,norm].")
          .unset_by("none"),
      or_none(key("lora.token_rows", in(&LoraOptions::token_rows),
                  "The ids of the tokens whose rows of the embedding and the head are trained beside the adapters, or "
                  "none. auto is the template's markers that are untrained in the base."))
          .unset_by("auto")
          .known_as({"trainable_token_indices"}),
      choice("lora.quantize", in(&LoraOptions::quantize),
             {{"none", LoraOptions::Quantize::kNone}, {"nf4", LoraOptions::Quantize::kNf4}},
             "nf4 keeps the layers' frozen matrices in 4 bits (QLoRA)."),
      key("lora.init", in(&LoraOptions::init),
          "A LoRA run, a checkpoint of one or a PEFT folder to start from. Its settings replace the recipe's, except a "
          "lora.dropout above 0.")
          .unset_by("none"),
  };
}

}  // namespace shardtune::recipe
