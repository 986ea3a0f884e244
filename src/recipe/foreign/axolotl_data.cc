// Axolotl's data sets, and how it lays their rows out.
#include <algorithm>
#include <array>

#include "recipe/foreign/axolotl.h"
#include "recipe/foreign/grpo_keys.h"
#include "recipe/foreign/trainer.h"

namespace shardtune::recipe::foreign {
namespace {

// What a data set wants around its texts. A run has one layout, where Axolotl has one for each data set.
struct Layout {
  Value* asked_by = nullptr;           // Null for texts and tokens, which need none.
  std::string name;                    // A value of data.template, or one of Axolotl's names for a chat template.
  std::array<std::string, 3> markers;  // Before the system text, before the prompt and after it.
  bool is_chat = false;

  bool is_like(const Layout& other) const { return name == other.name && markers == other.markers; }
};

// A format string around one field, or nothing if the field is not in it.
std::optional<std::pair<std::string, std::string>> around(const std::string& format, std::string_view field) {
  const size_t at = format.find(field);
  if (at == std::string::npos) return std::nullopt;
  return std::pair(format.substr(0, at), format.substr(at + field.size()));
}

class DataSet {
 public:
  DataSet(Translation& keys, std::string path, AxolotlRows rows) : keys_(keys), path_(std::move(path)) {
    read_place();
    Value& type = own("type");
    const bool is_custom = !type.is_given() && !keys.all(path_ + ".type").empty();
    if (rows == AxolotlRows::kPairs) {
      source.set(type, "format", "preference");
      is_custom ? read_custom_pairs() : read_pairs(type);
    } else if (rows == AxolotlRows::kUnpaired) {
      is_custom ? read_custom_unpaired() : read_unpaired(type);
    } else if (rows == AxolotlRows::kPrompts) {
      read_prompts_to_complete(type, is_custom);
    } else {
      is_custom ? read_custom_prompts() : read_rows(type);
    }
    const bool may_have_labels = rows == AxolotlRows::kAnswers || rows == AxolotlRows::kPairs;
    if (may_have_labels && source.text_of("format") != "tokens") source.set(type, "label", "none");
    read_share();
    for (Value* value : among("ds_type trust_remote_code preprocess_shards input_format"))
      value->no_effect("it tunes the datasets library");
    for (Value* value : among("input_transform logprobs_field drop_system_message skip"))
      value->only_off("it is not offered; change the file instead");
    for (Value* value : among("field* message_* roles* train_on_* chat_template* conversation split_thinking "
                              "template_thinking_key temperature"))
      value->no_effect("this type does not use it");
  }

  Source source;
  Layout layout;

 private:
  Value& own(const std::string& name) { return keys_(path_ + "." + name); }
  std::vector<Value*> among(std::string_view names) { return keys_.rest_among(names, path_); }

  void read_place() {
    Value& path = own("path");
    Value& revision = own("revision").no_effect("it is not set");
    Value& split = own("split");
    Value& by_split = own("data_files." + split.text().substr(0, split.text().find('[')));
    Value& files = by_split.is_given() ? by_split : own("data_files");
    source.named_by = {&path, &files};
    if (revision.is_set()) source.named_by.push_back(&revision);
    if (!path.is_set()) path.refuse("name a file, a folder or a Hub data set", "data.train");
    std::error_code unreadable;
    // Beside a local folder or a type's name, the files are relative to the working folder.
    const bool is_local = path.is_among("json csv parquet text") || fs::exists(path.text(), unreadable);
    for (const std::string& file : files.texts())
      source.paths.push_back(is_local ? file : start_of_files_in(path.text(), revision.text()) + file);
    if (!files.is_set() && path.is_set())
      source.paths = {path.text() + (revision.is_set() ? "@" + revision.text() : "")};
    for (Value* other : keys_.all(path_ + ".data_files")) other->no_effect("it is another split's");
    source.set(split, "split");
    // The name has then chosen the files, which have no splits.
    if (const std::string text = split.text(); by_split.is_given())
      source.set(split, "split", "train" + text.substr(std::min(text.find('['), text.size())));
    Value& subset = own("name");
    if (subset.texts().size() > 1) subset.refuse("list the data set once for each name", "data.train");
    if (subset.texts().size() <= 1) source.set(subset, "subset");
  }

  void read_share() {
    Value& weight = own("weight").no_effect("all rows are used");
    Value& shards = own("shards").no_effect("all rows are used");
    own("shards_idx").no_effect("the seed picks the rows");
    const double share =
        (weight.is_set() ? weight.number() : 1) / static_cast<double>(shards.is_set() ? shards.count() : 1);
    for (Value* value : {&weight, &shards}) {
      if (value->is_set() && share != 1)
        source.set(*value, "weight", fmt::format("{}", share)).differs("an epoch takes that share, but of other rows");
    }
  }

  void read_rows(Value& type) {
    if (!type.is_set()) {
      source.set(type, "format", "tokens");
    } else if (type.is_among("chat_template chat_template.default sharegpt")) {
      read_chats(type);
    } else if (type.is("completion")) {
      const bool is_lines = own("ds_type").is("text") || (!source.paths.empty() && source.paths[0].ends_with(".txt"));
      source.set(type, "format", is_lines ? "lines" : "text");
      if (!is_lines) source.set(own("field").or_else("text"), "prompt");
    } else if (type.is("input_output")) {
      source.set(type, "format", "auto");
    } else if (type.is_among("alpaca alpaca:* alpaca_instruct alpaca_chat gpteacher")) {
      source.set(type, "format", "alpaca");
      source.set(type, "answer", type.is("gpteacher") ? "response" : "output");
      source.set(type, "system", "none");
      if (!type.is_among("alpaca alpaca:instruct alpaca_instruct gpteacher"))
        type.differs("the prompt is Alpaca's usual one");
      layout = {&type, "none"};
    } else {
      type.refuse(
          "choose chat_template, alpaca, gpteacher, completion or input_output, or give the fields and a format",
          "data.format");
    }
  }

  void read_chats(Value& type) {
    Value& column = own("field_messages").or_else(type.is("sharegpt") ? "conversations" : "messages");
    source.set(type, "format", type.is("sharegpt") ? "sharegpt" : "messages");
    source.set(column, "prompt");
    read_messages(type);
    source.rename(own("field_tools"), {"tools"});
    source.rename(own("field_thinking"), {"reasoning_content"});
    source.rename(own("message_field_training"), {"train", "training"});
    source.rename(own("message_field_training_detail"), {"train_detail"});
    Value& roles = own("roles_to_train").no_effect("the answers are trained");
    for (const std::string& role : roles.texts()) {
      if (role != "assistant" && role != "gpt" && std::ranges::count(own("roles.assistant").texts(), role) == 0)
        roles.refuse("train the assistant alone, or every token with data.train_on=all", "data.train_on");
    }
    for (Value* end : among("train_on_eos train_on_eot")) {
      end->honoured("the end of each trained answer is trained");
      if (end->is_set() && !end->is("turn")) end->differs("the end of each trained answer is trained, and no other");
    }
    if (Value& splits = own("split_thinking").no_effect("it is off"); splits.flag())
      splits.differs("reasoning inside a content reaches the template there");
    own("template_thinking_key").no_effect("reasoning reaches the template under whichever key it reads");
  }

  void read_messages(Value& type) {
    for (Value* value : among("message_field_role message_property_mappings.role"))
      source.rename(*value, {"role", "from"});
    for (Value* value : among("message_field_content message_property_mappings.content"))
      source.rename(*value, {"content", "value"});
    for (Value* value : among("roles.user")) source.rename(*value, {"user", "human"});
    for (Value* value : among("roles.assistant")) source.rename(*value, {"assistant", "gpt"});
    for (Value* value : among("roles.* message_property_mappings.*")) {
      const std::string& path = value->entry().path;
      source.rename(*value, {std::string_view(path).substr(path.rfind('.') + 1)});
    }
    read_template(type);
  }

  void read_template(Value& type) {
    const bool has_own = own("chat_template").is_set();
    Value& name = has_own ? own("chat_template") : keys_("chat_template");
    Value& file = has_own ? own("chat_template_jinja") : keys_("chat_template_jinja");
    Value& chosen = file.is_set() && (!name.is_set() || name.is("jinja")) ? file : name.is_set() ? name : type;
    if (name.is("jinja")) name.honoured("in data.template");
    layout = {&chosen, &chosen == &type || name.is_among("tokenizer_default*") ? "auto" : chosen.text(), {}, true};
  }

  void read_pairs(Value& type) {
    const std::string name = type.text();
    const std::string family = name.substr(0, name.find('.'));
    const std::string kind = family == name ? "default" : name.substr(family.size() + 1);
    layout = {&type, "none"};
    if (family == "chat_template") {
      if (kind == "default") source.set(own("field_messages").or_else("messages"), "prompt");
      source.set(own("field_chosen").or_else("chosen"), "answer");
      source.set(own("field_rejected").or_else("rejected"), "rejected");
      read_messages(type);
    } else if (family == "chatml" || family == "llama3") {
      layout = {&type, family, {}, true};
      for (const auto& [known, column] : Words{{"intel", "question"}, {"icr", "input"}, {"prompt_pairs", "prompt"}}) {
        if (kind == known) source.set(type, "prompt", column);
      }
      if (kind != "argilla") return;
      source.set(type, "answer", "chosen_response");
      source.set(type, "rejected", "rejected_response");
    } else if (type.is_set() && family != "passthrough") {
      type.refuse("choose chat_template.default, a type of chatml or llama3, or give the fields", "data.format");
    }
  }

  void read_custom_pairs() {
    source.set(own("type.field_prompt").or_else("prompt"), "prompt");
    source.set(own("type.field_chosen").or_else("chosen"), "answer");
    source.set(own("type.field_rejected").or_else("rejected"), "rejected");
    read_custom_formats({"chosen", "rejected"});
  }

  void read_unpaired(Value& type) {
    const std::string name = type.text();
    const std::string family = name.substr(0, name.find('.'));
    const std::string kind = name.substr(std::min(family.size() + 1, name.size()));
    layout = {&type, "none"};
    if (!type.is_set()) return;
    if ((family != "chatml" && family != "llama3") ||
        std::ranges::count(Texts{"argilla", "argilla_chat", "intel", "prompt_pairs", "ultra"}, kind) == 0) {
      type.refuse("choose a type of chatml or llama3, or give the fields", "data.format");
      layout = {};
      return;
    }
    layout = {&type, family, {}, true};
    source.set(type, "label", "label");
    source.set(type, "format", kind == "argilla_chat" ? "messages" : "prompt_answer");
    source.set(type, "prompt",
               kind == "argilla_chat" ? "completion"
               : kind == "argilla"    ? "instruction"
               : kind == "intel"      ? "question"
                                      : "prompt");
    if (kind != "argilla_chat") source.set(type, "answer", "completion");
  }

  void read_custom_unpaired() {
    source.set(own("type"), "format", "prompt_answer");
    source.set(own("type.field_prompt").or_else("prompt"), "prompt");
    source.set(own("type.field_completion").or_else("completion"), "answer");
    source.set(own("type.field_label").or_else("label"), "label");
    read_custom_formats({"completion"});
  }

  // Any type is a Python function that makes the column `prompt`.
  void read_prompts_to_complete(Value& type, bool is_custom) {
    if (is_custom || (type.is_set() && !type.is_among("passthrough*"))) {
      for (Value* value : keys_.all(path_ + ".type")) {
        value->refuse(
            "a Python transform is not run; name the prompt's column in data.prompt, and do the rest with data.answer "
            "and data.system_prompt",
            "data.prompt");
      }
    }
    Value& rows = own("path");
    type.no_effect("the rows are read as they are");
    note_plain_texts(rows);
    read_template(rows);
  }

  // The text around the prompt, and around each of the `answers`.
  void read_custom_formats(const Texts& answers) {
    Value& format = own("type.prompt_format").or_else("{prompt}");
    const auto frame = around(format.text(), "{prompt}");
    if (!frame || around(format.text(), "{system}")) {
      source.set(own("type.field_system"), "system");
      format.refuse("write it as a Jinja file, and name that in data.template", "data.template");
    } else {
      source.set(own("type.field_system"), "system", "none");
      mark(format, "", frame->first, frame->second);
    }
    for (const std::string& side : answers) {
      Value& answer = own("type." + side + "_format").or_else("{" + side + "}").honoured("the answer is its column");
      const auto ends = around(answer.text(), "{" + side + "}");
      if (!ends || !ends->first.empty()) {
        answer.refuse("move the text before the answer to the end of prompt_format", "data.template");
      } else if (!ends->second.empty()) {
        answer.differs("the answer ends in the tokenizer's EOS instead");
      }
    }
  }

  // A format is BEFORE{instruction}BETWEEN{input}AFTER, or that without its input.
  void read_custom_prompts() {
    Value& instruction = own("type.field_instruction").or_else("instruction");
    Value& input = own("type.field_input").no_effect("the format has no {input}");
    Value& full = own("type.format");
    Value& bare = own("type.no_input_format").honoured("for rows without an input");
    const bool has_input = input.is_set() || full.is_set();
    source.set(own("type"), "format", "prompt_answer");
    source.set(instruction, "prompt");
    source.set(own("type.field_output").or_else("output"), "answer");
    Value& format = has_input ? full.or_else("{instruction} {input} ") : bare.or_else("{instruction} ");
    auto [before, after] =
        around(format.text(), "{instruction}").value_or(std::pair<std::string, std::string>("{input}", ""));
    if (const auto tail = around(after, "{input}")) {
      input.or_else("input");
      for (Value* value : {&instruction, &input}) source.set(*value, "prompt", Texts{instruction.text(), input.text()});
      source.set(format, "prompt_separator", escaped(tail->first));
      source.set(format, "empty_cells", "skip");
      after = tail->second;
    } else if (bare.is_set() && !input.is_set() && !bare.is(format.text())) {
      // The rows then have no input, and Axolotl takes this one.
      std::tie(before, after) = around(bare.text(), "{instruction}").value_or(std::pair(before, after));
    }
    if (around(before, "{input}")) format.refuse("put {instruction} first, and any {input} after it", "data.template");
    if (bare.is_set() && !bare.is(before + "{instruction}" + after)) bare.differs("`format` serves, without its input");
    if (!has_input) instruction.differs("a column named input is read only if field_input names it");
    mark(format, read_custom_system(), before, after);
  }

  // Returns what comes before a system text.
  std::string read_custom_system() {
    Value& column = own("type.field_system").honoured("rows that have it start with it");
    if (column.is_set() && !column.is("system")) source.set(column, "system");
    Value& format = own("type.system_format").or_else("{system}").honoured("in data.system_start");
    const auto [before, after] = around(format.text(), "{system}").value_or(std::pair(format.text(), std::string()));
    Value& text = own("type.system_prompt").no_effect("it is not set");
    if (text.is_set()) text.to("data.default_system", escaped(text.text() + after));
    if (!after.empty()) format.differs("what follows {system} follows system_prompt, but not a row's own system text");
    return before;
  }

  void mark(Value& format, const std::string& system, const std::string& before, const std::string& after) {
    layout = {&format, (system + before + after).empty() ? "none" : "markers", {system, before, after}};
  }

  Translation& keys_;
  std::string path_;
};

void assign_layout(const Layout& layout) {
  Value& value = *layout.asked_by;
  if (value.entry().path.ends_with("_jinja")) {
    const bool is_file = layout.name.find('{') == std::string::npos;
    if (is_file) value.to("data.template");
    if (!is_file) value.refuse("save it as a .jinja file, and give that file's name", "data.template");
  } else if (layout.name == "markers") {
    value.to("data.template", "markers")
        .to("data.system_start", escaped(layout.markers[0]))
        .to("data.prompt_start", escaped(layout.markers[1]))
        .to("data.answer_start", escaped(layout.markers[2]))
        .differs("a sample starts with no BOS, unless the format spells it out")
        .yields_to("data.template");
  } else if (layout.name == "none" || layout.name == "auto") {
    value.to("data.template", layout.name);
  } else if (layout.name == "chatml") {
    value.to("data.template", "chatml");
  } else {
    use_own_template(value);
  }
}

// Unlike layouts give way to the first chat template, or to the model's own.
void assign_layouts(std::vector<Layout> layouts) {
  std::erase_if(layouts, [](const Layout& layout) { return layout.asked_by == nullptr; });
  if (layouts.empty()) return;
  const auto first_chat = std::ranges::find(layouts, true, &Layout::is_chat);
  const bool are_alike = std::ranges::all_of(layouts, [&](const Layout& other) { return other.is_like(layouts[0]); });
  const Layout chosen = are_alike ? layouts[0] : first_chat != layouts.end() ? *first_chat : Layout{.name = "auto"};
  for (const Layout& layout : layouts) {
    if (layout.is_like(chosen)) {
      assign_layout(layout);
    } else {
      layout.asked_by->differs("the run has one layout, so these rows go through its chat template too");
    }
  }
}

void translate_length(Translation& keys, std::vector<Source>& sources) {
  Value& length = keys("sequence_len").or_else("512");
  Value& excess = keys("excess_length_strategy").honoured("in data.max_length");
  for (Source& source : sources) {
    const bool is_text = source.text_of("format") == "text" || source.text_of("format") == "lines";
    source.set(length, "max_length", is_text ? "auto" : length.text());
    if (is_text) length.differs("a text is one sample, up to the model's context, and is not split into pieces");
    if (!is_text && !excess.is("truncate")) length.differs("a longer sample is cut to it, not dropped");
  }
}

void translate_tokenizer(Translation& keys) {
  Value& plain = keys("tokens");
  Value& special = keys("special_tokens.additional_special_tokens");
  Texts added = special.texts();
  std::ranges::copy(plain.texts(), std::back_inserter(added));
  for (Value* value : {&plain, &special}) value->to("data.added_tokens", added);
  for (Value* value : keys.rest_among("special_tokens.bos_token special_tokens.eos_token eot_tokens")) {
    value->no_effect("it is not set");
    if (value->is_set()) value->differs("the tokenizer keeps its own, and an answer ends as the template has it");
  }
  keys.no_effect({"special_tokens"}, "samples are never padded");
  for (Value* value : keys.rest_among("added_tokens_overrides"))
    value->only_off("rename them in the tokenizer's files");
  if (Value& other = keys("tokenizer_use_mistral_common").no_effect("it is off"); other.flag())
    other.differs("the model's tokenizer.json and chat template are used");
  if (Value& untrained = keys("fix_untrained_tokens").no_effect("it is off"); !untrained.is_off())
    untrained.differs("the rows of markers that the base never learnt are trained, as lora.token_rows says");
  for (Value* value : keys.rest_among("tokenizer_* resize_token_embeddings_to_32x mean_resizing_embeddings"))
    value->no_effect("the tokenizer is read as it is saved, and new tokens get rows as needed");
}

void translate_order(Translation& keys) {
  Value& packed = keys("sample_packing").no_effect("samples are never padded");
  if (packed.flag()) packed.differs("a batch counts samples, not packs, so raise train.batch for steps as large");
  if (Value& in_order = keys("curriculum_sampling").no_effect("it is off"); in_order.flag())
    in_order.to("data.shuffle", "false");
  for (Value* value : keys.rest_among("dataset_exact_deduplication min_sample_len")) {
    value->no_effect("it is off");
    if (!value->is_off()) value->differs("no row is left out for this");
  }
  for (Value* value : keys.rest_among("eval_sequence_len")) {
    value->no_effect("it is not set");
    if (value->is_set()) value->differs("sequence_len holds for validation too");
  }
  if (Value& streams = keys("streaming").no_effect("it is off"); streams.flag())
    streams.differs("all rows are fetched and tokenised before step 1");
  for (Value* value : keys.rest_among("dataset_shard_num")) value->only_off("give each data set a slice in its split");
  for (Value* value : keys.rest_among("sample_packing_* eval_sample_packing pad_to_* multipack_* batch_flattening "
                                      "pretrain_multipack_* pretraining_sample_concatenation max_packed_sequence_len "
                                      "streaming_*"))
    value->no_effect("samples are never padded");
  for (Value* value : keys.rest_among("shuffle_*")) value->no_effect("each epoch is shuffled as a whole");
  for (Value* value : keys.rest_among("dataset_* skip_prepare_dataset num_dataset_shards_to_save preprocess_iterable "
                                      "push_dataset_to_hub hf_use_auth_token"))
    value->no_effect("samples are cached in shardtune's own way");
}

}  // namespace

bool translate_axolotl_data(Translation& keys, AxolotlRows rows) {
  std::vector<Layout> layouts;
  const auto read_list = [&](const std::string& section) {
    std::vector<Source> sources;
    for (const std::string& path : numbered_sections(keys, section)) {
      DataSet set(keys, path, rows);
      layouts.push_back(set.layout);
      sources.push_back(std::move(set.source));
    }
    for (Value* value : keys.rest_among(section)) {
      if (sources.empty()) value->only_off("write a list of data sets, each with a path and a type");
    }
    if (rows != AxolotlRows::kPrompts) translate_length(keys, sources);
    return sources;
  };
  std::vector<Source> train = read_list("datasets");
  const std::vector<Source> validation = read_list("test_datasets");
  for (Value* value : keys.rest_among("sequence_len excess_length_strategy"))
    value->no_effect(rows == AxolotlRows::kPrompts ? "it does not limit GRPO's prompts" : "there is no data set");
  for (Value* value : keys.rest("pretraining_dataset")) {
    value->no_effect("it is not set");
    if (value->is_set())
      value->refuse("nothing is streamed; list it under datasets, with type: completion and a slice", "data.train");
  }
  Value& size = keys("val_set_size").no_effect("test_datasets are validated on");
  const bool validates = !validation.empty() || hold_out(size, train);
  assign_layouts(layouts);
  assign_sources(train, validation);

  Value& inputs = keys("train_on_inputs").no_effect("`rl` trains only answers");
  if (rows == AxolotlRows::kAnswers) inputs.to("data.train_on", inputs.flag() ? "all" : "answers");
  for (Value* value : keys.rest_among("chat_template chat_template_jinja")) {
    value->no_effect("it is not set, or another names the template");
    if (value->is_set() && std::ranges::none_of(layouts, &Layout::is_chat))
      value->differs("no data set uses it, and the result's template is the layout that was trained");
  }
  keys("chat_template_kwargs.enable_thinking").to("data.thinking");
  for (Value* value : keys.rest("chat_template_kwargs")) {
    value->no_effect("it is not set");
    if (value->is_set())
      value->refuse("give the rows a column chat_template_kwargs, or set it in the template", "data.template");
  }
  keys("default_system_message").no_effect("Axolotl's templates have no default for it to replace");
  translate_tokenizer(keys);
  translate_order(keys);
  return validates;
}

}  // namespace shardtune::recipe::foreign
