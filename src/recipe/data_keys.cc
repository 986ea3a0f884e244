#include "data/encode/built_in_templates.h"
#include "data/encode/part_format.h"
#include "recipe/key_tables.h"
#include "recipe/mix_entry.h"

namespace shardtune::recipe {
namespace {

using data::DataOptions;
using data::Format;
using data::Markers;
using data::TrainOn;
using Texts = std::vector<std::string>;

// One text is written without brackets, as before there were lists.
Setting one_or_several(const Texts& texts) {
  return texts.size() == 1 ? Setting(texts.front()) : Member<Texts>::load(texts);
}

Texts texts_in(const Setting& setting) {
  if (const auto* one = std::get_if<std::string>(&setting)) return {*one};
  return std::holds_alternative<Texts>(setting) ? std::get<Texts>(setting) : Texts();
}

KeyBuilder texts_key(std::string name, Texts DataOptions::* member, std::string help) {
  const auto get = [member](const Recipe& recipe) { return one_or_several(recipe.data.*member); };
  const auto set = [member](Recipe& recipe, const Setting& setting) { recipe.data.*member = texts_in(setting); };
  return KeyBuilder({.name = std::move(name), .help = std::move(help), .takes_several = true, .get = get, .set = set});
}

// An item is a path, or an entry of a mix.
void set_sources(const Setting& setting, Texts& paths, std::vector<data::MixEntry>& mix) {
  paths = texts_in(setting);
  mix.clear();
  if (std::ranges::none_of(paths, is_mix_entry)) return;
  for (std::string& item : paths) mix.push_back(read_mix_entry(std::string(item), item));
}

Setting sources_of(const Texts& paths, const std::vector<data::MixEntry>& mix) {
  if (mix.empty()) return one_or_several(paths);
  Texts items;
  for (const data::MixEntry& entry : mix) items.push_back(entry.text);
  return items;
}

KeyBuilder train_key(std::string name, std::string help) {
  return KeyBuilder({
      .name = std::move(name),
      .help = std::move(help),
      .takes_several = true,
      .takes_mix = true,
      .get = [](const Recipe& recipe) { return sources_of(recipe.data.train, recipe.data.mix); },
      .set = [](Recipe& recipe, const Setting& setting) { set_sources(setting, recipe.data.train, recipe.data.mix); },
  });
}

KeyBuilder validation_key(std::string name, std::string help) {
  const auto get = [](const Recipe& recipe) {
    const DataOptions& data = recipe.data;
    return data.validation_fraction > 0 ? data.validation_fraction : sources_of(data.validation, data.validation_mix);
  };
  const auto set = [](Recipe& recipe, const Setting& setting) {
    set_sources(setting, recipe.data.validation, recipe.data.validation_mix);
    if (std::ranges::any_of(recipe.data.validation_mix, [](const data::MixEntry& entry) { return entry.weight != 1; }))
      throw InputError("data.validation takes each of its rows once; remove the weight");
    recipe.data.validation_fraction = std::holds_alternative<double>(setting) ? std::get<double>(setting) : 0;
  };
  return KeyBuilder({.name = std::move(name),
                     .type = Type::kFileOrFraction,
                     .help = std::move(help),
                     .takes_several = true,
                     .takes_mix = true,
                     .get = get,
                     .set = set});
}

KeyBuilder label_key(std::string name, std::string help) {
  const auto get = [](const Recipe& recipe) {
    Texts columns = recipe.data.more_labels;
    if (!recipe.data.label.empty()) columns.insert(columns.begin(), recipe.data.label);
    return one_or_several(columns);
  };
  const auto set = [](Recipe& recipe, const Setting& setting) {
    const Texts columns = texts_in(setting);
    recipe.data.label = columns.empty() ? "" : columns.front();
    recipe.data.more_labels.assign(columns.begin() + (columns.empty() ? 0 : 1), columns.end());
  };
  return KeyBuilder({.name = std::move(name), .help = std::move(help), .takes_several = true, .get = get, .set = set});
}

KeyBuilder separator_key(std::string name, std::string help) {
  const auto get = [](const Recipe& recipe) {
    const std::string& text = recipe.data.prompt_separator;
    return text == DataOptions().prompt_separator ? Setting() : Setting(text.empty() ? "none" : text);
  };
  const auto set = [](Recipe& recipe, const Setting& setting) {
    const auto* text = std::get_if<std::string>(&setting);
    recipe.data.prompt_separator = text == nullptr ? DataOptions().prompt_separator : *text == "none" ? "" : *text;
  };
  return KeyBuilder({.name = std::move(name), .help = std::move(help), .get = get, .set = set});
}

template <typename T>
Field<T> among_markers(T Markers::* member) {
  return field(&Recipe::data, &DataOptions::markers, member);
}

Texts template_names() {
  Texts names = data::part_format_names();
  names.insert(names.begin(), {"auto", "none", data::kPlainName, data::kChatMlName});
  return names;
}

std::vector<Key> source_keys() {
  return {
      train_key("data.train",
                "What to train on: a file, a pattern with *, a folder, a Hub data set, several as [a,b], or a mix as "
                "[{path: a, weight: 2}, b].")
          .known_as({"dataset"}),
      validation_key("data.validation", "Data to validate on, or the fraction of data.train to hold out.")
          .unset_by("none")
          .above(0)
          .below(1),
      choice("data.hold_out", in(&DataOptions::holds_out_singly), {{"auto", false}, {"samples", true}},
             "auto keeps each chain, chat and repeated prompt on one side of a validation split. samples splits sample "
             "by sample."),
      key("data.split", in(&DataOptions::split),
          "The split of a folder or Hub data set, a slice of the rows, or both, as in train[:95%].")
          .unset_by("auto"),
      key("data.validation_split", in(&DataOptions::validation_split),
          "The split or slice of data.validation, as in test or train[95%:]. Without data.validation, it selects from "
          "data.train.")
          .unset_by("auto"),
      key("data.subset", in(&DataOptions::subset), "The config of a data set that has several, such as main.")
          .unset_by("auto"),
      key("data.sheet", in(&DataOptions::sheet), "The sheet of a workbook. auto is the only one that has rows.")
          .unset_by("auto"),
      key("data.encoding", in(&DataOptions::encoding),
          "The files' encoding, such as windows-1250. auto is UTF-8, or what a byte-order mark says.")
          .unset_by("auto"),
      key("data.delimiter", in(&DataOptions::delimiter),
          R"(The character between cells, such as \t. auto finds commas, semicolons, tabs and vertical bars.)")
          .unset_by("auto"),
      choice("data.line_breaks", in(&DataOptions::keeps_line_breaks), {{"auto", false}, {"keep", true}},
             "auto reads a table or text whose every line ends in CRLF, or in CR, as if they ended in LF."),
  };
}

std::vector<Key> column_keys() {
  return {
      choice("data.format", in(&DataOptions::format),
             {{"auto", Format::kAuto},
              {"text", Format::kText},
              {"lines", Format::kLines},
              {"prompt_answer", Format::kPromptAnswer},
              {"alpaca", Format::kAlpaca},
              {"messages", Format::kMessages},
              {"sharegpt", Format::kShareGpt},
              {"preference", Format::kPreference},
              {"tokens", Format::kTokens}},
             "What a row holds. auto goes by the columns."),
      texts_key("data.prompt", &DataOptions::prompt,
                "The prompt's column, or several as [a,b]. auto finds prompt, question, instruction or input, in any "
                "case.")
          .unset_by("auto"),
      separator_key("data.prompt_separator", "The text between several prompt columns, or none. auto is a blank line.")
          .unset_by("auto")
          .special({"none"}),
      choice("data.empty_cells", in(&DataOptions::skips_empty_cells), {{"join", false}, {"skip", true}},
             "Whether an empty cell among several prompt columns gets its separator."),
      key("data.answer", in(&DataOptions::answer),
          "The answer's column. auto finds answer, response, output or completion, in any case, or for a preference "
          "chosen. For prompts to complete it is the expected answer, which may be a member, as in "
          "reward_model.ground_truth.")
          .unset_by("auto"),
      key("data.rejected", in(&DataOptions::rejected),
          "The column of a preference's rejected answer. auto finds rejected.")
          .unset_by("auto"),
      key("data.rejected_prompt", in(&DataOptions::rejected_prompt),
          "The column of the rejected answer's own prompt, if it has one.")
          .unset_by("none"),
      label_key("data.label",
                "The label column for classification or regression, or several as [a,b]. auto finds label, labels, "
                "class, target or score, ignoring case. In a file of answers, it marks each as good or bad: kto "
                "learns from both, other objectives skip the bad ones, and none ignores such a column.")
          .unset_by("auto")
          .special({"none"}),
      key("data.system", in(&DataOptions::system),
          "The column of system texts, or none. auto finds system or system_prompt.")
          .unset_by("auto")
          .special({"none"}),
      key("data.system_prompt", in(&DataOptions::system_prompt),
          "A system text for every sample, in place of any other.")
          .unset_by("none"),
      key("data.default_system", in(&DataOptions::default_system),
          "The system text of a chat that has none, in training and in the result's template. auto is the one that all "
          "training samples share, and none leaves the template as it is.")
          .unset_by("auto")
          .special({"none"}),
      key("data.parent", in(&DataOptions::parent),
          "The column with the id of the previous row in a conversation, as in parent_id.")
          .unset_by("none"),
      key("data.id", in(&DataOptions::id), "The column that data.parent refers to. auto is id.").unset_by("auto"),
      choice("data.chains", in(&DataOptions::only_leaves), {{"all", false}, {"leaves", true}},
             "With data.parent, whether every row ends a sample, or only rows without children."),
      key("data.skip_parent", in(&DataOptions::skip_parent),
          "The probability that a training sample loses each earlier exchange of its chain.")
          .at_most(1),
      key("data.random_parent", in(&DataOptions::random_parent),
          "The probability that a random row takes the place of a training sample's first earlier exchange.")
          .at_most(1),
      texts_key("data.rename", &DataOptions::rename,
                "New names for columns, keys of messages and roles, as in [speaker=role,bot=assistant].")
          .unset_by("none"),
      texts_key("data.replace", &DataOptions::replace,
                "Texts to replace in prompts and answers, in order, as in [ChatGPT=Ada,OpenAI=Acme].")
          .unset_by("none"),
  };
}

std::vector<Key> sample_keys() {
  return {
      key("data.template", in(&DataOptions::chat_template),
          "A .jinja file with a chat template. auto is the model's own, or plain if it has none. plain writes the "
          "roles "
          "as words, chatml is ChatML, and none joins the texts as they are. markers lays a chat "
          "out as H2O LLM Studio does, and torchtune_FAMILY as torchtune does.")
          .special(template_names())
          .known_as({"chat_template"}),
      key("data.date", in(&DataOptions::date),
          "The day for a template that writes today's, as in 2025-05-01. auto is the day on which the run first "
          "starts.")
          .unset_by("auto"),
      choice("data.thinking", in(&DataOptions::thinking), {{"auto", std::nullopt}, {"true", true}, {"false", false}},
             "The default of the template's enable_thinking in the result. auto is what all training samples share."),
      choice("data.tools", in(&DataOptions::tools_as_text), {{"auto", false}, {"text", true}},
             "text writes tools, calls and results into the messages as JSON, for a template with no place for them."),
      key("data.system_start", among_markers(&Markers::system_start), "The marker before a system text.")
          .unset_by("none"),
      key("data.prompt_start", among_markers(&Markers::prompt_start), "The marker before a prompt.").unset_by("none"),
      key("data.answer_start", among_markers(&Markers::answer_start), "The marker between a prompt and its answer.")
          .unset_by("none"),
      key("data.eos_after", among_markers(&Markers::eos_after),
          "With markers, which of system, prompt and answer end in EOS. auto is [answer]. [nothing] leaves it out "
          "after a text too.")
          .unset_by("auto"),
      choice(
          "data.prefix_space", among_markers(&Markers::prefix_space),
          {{"auto", std::nullopt}, {"true", true}, {"false", false}},
          "Whether the tokenizer puts a space before a text, as transformers' add_prefix_space. auto is as its files "
          "say."),
      choice("data.train_on", in(&DataOptions::train_on),
             {{"answers", TrainOn::kAnswers}, {"last_answer", TrainOn::kLastAnswer}, {"all", TrainOn::kAll}},
             "Which tokens of a chat are trained."),
      choice("data.message_weights", in(&DataOptions::ignores_weights), {{"auto", false}, {"ignore", true}},
             "auto follows each message's own loss settings, such as a weight of 0."),
      key("data.max_length", in(&DataOptions::max_length),
          "The most tokens in a sample. auto is the model's context length.")
          .unset_by("auto")
          .at_least(2)
          .known_as({"max_seq_len"}),
      choice("data.keep", in(&DataOptions::keeps_end), {{"start", false}, {"end", true}},
             "Which end of a sample is kept when it is truncated."),
      key("data.skip_empty", in(&DataOptions::skip_empty), "Whether to skip rows with an empty answer or text."),
      key("data.shuffle", in(&DataOptions::shuffle), "Whether to shuffle each epoch. false is file order."),
      key("data.drop_last", in(&DataOptions::drop_last), "Whether an epoch leaves out a last step that is short."),
      key("data.epoch_steps", in(&DataOptions::epoch_steps), "The most steps in an epoch.")
          .unset_by("none")
          .at_least(1),
  };
}

}  // namespace

std::vector<Key> data_keys() {
  std::vector<Key> all = source_keys();
  for (const std::vector<Key>& more : {column_keys(), sample_keys()}) all.insert(all.end(), more.begin(), more.end());
  return all;
}

}  // namespace shardtune::recipe
