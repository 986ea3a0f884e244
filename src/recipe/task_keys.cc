#include "recipe/key_tables.h"

namespace shardtune::recipe {
namespace {

using data::DataOptions;
using data::Format;

KeyBuilder validation_key(std::string name, std::string help) {
  const auto get = [](const Recipe& recipe) {
    const DataOptions& data = recipe.data;
    return data.validation_fraction > 0 ? data.validation_fraction : Member<std::string>::load(data.validation);
  };
  const auto set = [](Recipe& recipe, const Setting& setting) {
    recipe.data.validation = std::holds_alternative<std::string>(setting) ? std::get<std::string>(setting) : "";
    recipe.data.validation_fraction = std::holds_alternative<double>(setting) ? std::get<double>(setting) : 0;
  };
  return KeyBuilder(
      {.name = std::move(name), .type = Type::kFileOrFraction, .help = std::move(help), .get = get, .set = set});
}

}  // namespace

std::vector<Key> task_keys() {
  return {
      key("data.train", in(&DataOptions::train), "The file to train on.").known_as({"dataset"}),
      validation_key("data.validation", "A file to validate on, or the fraction of data.train to hold out for that.")
          .unset_by("none")
          .above(0)
          .below(1),
      choice("data.format", in(&DataOptions::format),
             {{"auto", Format::kAuto},
              {"text", Format::kText},
              {"prompt_answer", Format::kPromptAnswer},
              {"messages", Format::kMessages},
              {"tokens", Format::kTokens}},
             "What a row holds. auto goes by the columns.")
          .unsupported({"alpaca", "sharegpt", "preference"}),
      key("data.prompt", in(&DataOptions::prompt),
          "The prompt's column. auto finds prompt, question, instruction or input, in any case.")
          .unset_by("auto"),
      key("data.answer", in(&DataOptions::answer),
          "The answer's column. auto finds answer, response, output or completion, in any case.")
          .unset_by("auto"),
      key("data.template", in(&DataOptions::chat_template),
          "A .jinja file with a chat template. auto is the model's own, and none uses no template.")
          .special({"auto", "none"})
          .known_as({"chat_template"}),
      key("data.max_length", in(&DataOptions::max_length), "The most tokens in a sample. A longer one keeps its start.")
          .at_least(2)
          .known_as({"max_seq_len"}),
      key("data.shuffle", in(&DataOptions::shuffle), "Whether to shuffle each epoch. false is file order."),

      key("checkpoint.every", in(&CheckpointOptions::every),
          "Steps between checkpoints. auto is about ten minutes, and 0 is never. Otherwise the last step is saved too.")
          .unset_by("auto")
          .may_change()
          .known_as({"save_steps"}),
      key("checkpoint.keep", in(&CheckpointOptions::keep), "How many checkpoints to keep.").at_least(1).may_change(),
      key("checkpoint.resume", in(&CheckpointOptions::resume),
          "A checkpoint folder to continue from. auto is the output's newest, and none starts at step 1.")
          .special({"auto", "none"})
          .may_change(),
  };
}

}  // namespace shardtune::recipe
