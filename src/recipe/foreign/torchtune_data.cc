// torchtune's tokenizers and data sets.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "recipe/any_length.h"
#include "recipe/foreign/torchtune.h"

namespace shardtune::recipe::foreign {
namespace {

struct Builder {
  std::string_view name;
  const char* format;
  const char* source = nullptr;
  // Native keys, each with torchtune's name of the column and the column that it reads by default.
  std::vector<std::array<const char*, 3>> columns;
  const char* subset = nullptr;
};

const std::vector<Builder>& builders() {
  using Columns = decltype(Builder::columns);
  const Columns alpaca = {{"data.prompt", "instruction", "instruction"},
                          {"data.prompt", "input", "input"},
                          {"data.answer", "output", "output"}};
  const Columns instruct = {{"data.prompt", "input", "input"}, {"data.answer", "output", "output"}};
  const Columns preference = {{"data.answer", "chosen", "chosen"}, {"data.rejected", "rejected", "rejected"}};
  static const std::vector<Builder> all = {
      {"alpaca_dataset", "alpaca", "tatsu-lab/alpaca", alpaca},
      {"alpaca_cleaned_dataset", "alpaca", "yahma/alpaca-cleaned", alpaca},
      {"instruct_dataset", "prompt_answer", nullptr, instruct},
      {"grammar_dataset", "prompt_answer", "liweili/c4_200m", instruct},
      {"samsum_dataset",
       "prompt_answer",
       "Samsung/samsum",
       {{"data.prompt", "input", "dialogue"}, {"data.answer", "output", "summary"}}},
      {"chat_dataset", "messages"},
      {"slimorca_dataset", "sharegpt", "Open-Orca/SlimOrca-Dedup", {{"data.prompt", "conversations", "conversations"}}},
      {"text_completion_dataset", "text"},
      {"preference_dataset", "preference", nullptr, preference},
      {"hh_rlhf_helpful_dataset", "preference", "RLHFlow/HH-RLHF-Helpful-standard", preference},
      {"stack_exchange_paired_dataset",
       "preference",
       "lvwerra/stack-exchange-paired",
       {{"data.prompt", "prompt", "question"},
        {"data.answer", "chosen", "response_j"},
        {"data.rejected", "rejected", "response_k"}},
       "data/rl"},
  };
  return all;
}

// The native keys for texts decode backslashes themselves.
std::string escaped(std::string_view text) {
  std::string out;
  for (const char c : text) out.append(c == '\\' ? 2 : 1, c);
  return out.empty() ? "none" : out;
}

void translate_tags(Value& tags, std::string_view before, std::string_view after) {
  tags.to("data.prompt_start", escaped(before)).to("data.answer_start", escaped(after));
}

void translate_tokenizer(Translation& keys) {
  Value& tokenizer = keys("tokenizer._component_");
  Value& tags = keys("tokenizer.prompt_template");
  Value& user = keys("tokenizer.prompt_template.user");
  const std::string name = component_name(tokenizer);
  const std::string family = name.starts_with("qwen") ? "qwen2" : name.substr(0, name.find('_'));
  const std::string own_tags = family == "llama2"    ? "Llama2ChatTemplate"
                               : family == "mistral" ? "MistralChatTemplate"
                                                     : "";
  const std::string tags_name = component_name(tags);
  // These two have their format as a default template, which any other replaces.
  const bool is_replaced = !own_tags.empty() && (user.is_given() || (tags.is_given() && tags_name != own_tags));
  const bool is_known = !own_tags.empty() || family == "llama3" || family == "qwen2" || family == "phi3";
  if (family == "gemma" || is_replaced) {
    tokenizer.to("data.template", "torchtune_plain");
  } else if (is_known) {
    tokenizer.to("data.template", "torchtune_" + family);
  } else {
    tokenizer.to("data.template", "auto").differs("samples follow the model's own chat template");
  }
  if (!tags.is_set() || tags_name == own_tags) {
    tags.honoured("in data.template");
  } else if (tags_name == "SummarizeTemplate") {
    translate_tags(tags, "Summarize this dialogue:\n", "\n---\nSummary:\n");
  } else if (tags_name == "GrammarErrorCorrectionTemplate") {
    translate_tags(tags, "Correct this to standard English: ", "\n---\nCorrected: ");
  } else if (tags_name == "QuestionAnswerTemplate") {
    translate_tags(tags, "Question: ", "\n\nAnswer: ");
  } else {
    tags.refuse("write it as a Jinja file, and name that in data.template", "data.template");
  }
  if (user.texts().size() == 2) translate_tags(user, user.texts()[0], user.texts()[1]);
  for (Value* role : keys.rest("tokenizer.prompt_template"))
    role->refuse("only the user's two tags are read; name a Jinja file in data.template", "data.template");
  keys("tokenizer.truncation_type", "right").to("data.keep", {{"right", "start"}, {"left", "end"}});
}

void translate_length(Translation& keys, bool is_text) {
  Value& length = keys("tokenizer.max_seq_len");
  length.to("data.max_length", std::to_string(length.is_set() ? length.count() - (is_text ? 1 : 0) : kAnyLength));
  if (length.is_set() && !is_text && component_name(keys("tokenizer._component_")).starts_with("qwen"))
    length.differs("a sample that is not cut trains its end token, which torchtune then masks");
}

bool is_file_type(const Value& source) {
  return source.is("json") || source.is("csv") || source.is("parquet") || source.is("text");
}

// Adds the files or the Hub id of the data set at `path` to `sources`, and the keys that named them to `values`.
void gather_sources(Translation& keys, const std::string& path, const Builder& builder, Texts& sources,
                    std::vector<Value*>& values) {
  Value& source = builder.source == nullptr ? keys(path + ".source") : keys(path + ".source", builder.source);
  const std::string split = keys(path + ".split", "train").text();
  Value& by_split = keys(path + ".data_files." + split.substr(0, split.find('[')));
  Value& files = by_split.is_given() ? by_split : keys(path + ".data_files");
  Value& revision = keys(path + ".revision");
  Value& folder = keys(path + ".data_dir");
  values.insert(values.end(), {&source, &files});
  std::string start;
  if (!is_file_type(source)) {
    const std::string repository = source.text() + (revision.is_set() ? "@" + revision.text() : "");
    if (revision.is_set()) values.push_back(&revision);
    std::error_code unreadable;
    const bool is_local = fs::exists(source.text(), unreadable);
    start = (is_local ? "" : "hf://datasets/") + repository + "/";
    if (!files.is_set()) sources.push_back(repository);
  } else if (folder.is_set()) {
    values.push_back(&folder);
    start = folder.text() + "/";
    if (!files.is_set()) sources.push_back(folder.text());
  }
  if (!source.is_set() || (is_file_type(source) && !files.is_set() && !folder.is_set()))
    source.refuse("name a Hub data set, or a type such as json with data_files", "data.train");
  for (const std::string& file : files.texts()) sources.push_back(file.starts_with('/') ? file : start + file);
  for (Value* other : keys.all(path + ".data_files")) other->no_effect("it is another split's");
  keys.no_effect(path, {"cache_dir", "num_proc", "trust_remote_code", "token", "keep_in_memory", "download_mode"},
                 "it tunes the datasets library");
}

void translate_columns(Translation& keys, const std::string& path, const Builder& builder) {
  std::map<std::string, std::vector<Value*>> by_key;
  for (const auto& [key, name, column] : builder.columns)
    by_key[key].push_back(&keys(path + ".column_map." + name, column));
  keys(path + ".column_map").no_effect("it is not set");
  for (auto& [key, values] : by_key) {
    // Alpaca's input is optional, unless it is named.
    if (values.size() > 1 && std::ranges::none_of(values, &Value::is_given)) continue;
    Texts columns;
    for (const Value* value : values) columns.push_back(value->text());
    for (Value* value : values) value->to(key, columns);
  }
}

void translate_rows(Translation& keys, const std::string& path, const Builder& builder) {
  Value& component = keys(path + "._component_").to("data.skip_empty", "false").to("data.drop_last", "true");
  const std::string_view format = builder.format;
  if (format == "messages") {
    keys(path + ".conversation_style").to("data.format", {{"sharegpt", "sharegpt"}, {"openai", "messages"}});
    keys(path + ".conversation_column").to("data.prompt");
  } else if (format == "text") {
    const bool is_lines = keys(path + ".source").is("text");
    component.to("data.format", is_lines ? "lines" : "text");
    Value& column = keys(path + ".column", "text").no_effect("a text file has one column");
    if (!is_lines) column.to("data.prompt");
    Value& end = keys(path + ".add_eos", "true");
    end.to("data.eos_after", end.flag() ? "auto" : "nothing");
    keys(path + ".split_across_pack").no_effect("samples are never split");
  } else {
    component.to("data.format", format);
  }
  translate_columns(keys, path, builder);
  if (format == "text") return;
  component.to("data.system", "none");
  Value& system = keys(path + ".new_system_prompt").no_effect("it is not set");
  if (system.is_set()) system.to("data.system_prompt", escaped(system.text()));
  Value& input = keys(path + ".train_on_input", format == "alpaca" ? "true" : "false");
  input.to("data.train_on", input.flag() ? "all" : "answers");
  Value& masking = keys(path + ".masking_strategy").no_effect("it is not set");
  if (masking.is_set()) {
    masking.to("data.train_on",
               {{"train_on_all", "all"}, {"train_on_assistant", "answers"}, {"train_on_last", "last_answer"}});
  }
}

void translate_packing(Translation& keys, const std::string& path) {
  Value& packed = keys(path + ".packed").no_effect("samples are never padded");
  if (packed.flag()) packed.differs("a batch counts samples, not packs, so raise train.batch for steps as large");
  keys(path + ".filter_fn").only_off("shardtune runs no Python; filter the file instead");
}

// One set of keys reads every data set, so another may differ from the first only in where it comes from.
void check_alike(Translation& keys, const std::string& path, const std::string& first) {
  const auto is_place = [](std::string_view name) {
    return name == ".source" || name.starts_with(".data_files") || name == ".split" || name == ".packed" ||
           name == ".data_dir" || name == ".revision";
  };
  std::set<std::string> names;
  for (const std::string& section : {path, first}) {
    for (const Value* value : keys.all(section)) names.insert(value->entry().path.substr(section.size()));
  }
  for (const std::string& name : names) {
    if (is_place(name)) continue;
    Value& own = keys(path + name);
    const Value& model = keys(first + name);
    own.honoured("as in " + first);
    if (own.is_given() && !own.is(model.entry().text()))
      own.refuse(fmt::format("all data sets are read alike, and {}{} is {}", first, name, model.entry().text()));
    if (!own.is_given()) own.differs(fmt::format("all data sets are read alike, so {}{} applies", first, name));
  }
}

// A section is one data set, or a list of them.
Texts parts_of(Translation& keys, const std::string& section) {
  constexpr int kMostDataSets = 100;
  Texts paths;
  for (int i = 0; i <= kMostDataSets; ++i) {
    const std::string path = fmt::format("{}.{}", section, i);
    if (keys.all(path).empty()) break;
    if (i == kMostDataSets)
      throw InputError("{} lists over {} data sets; name files by a glob", section, kMostDataSets);
    paths.push_back(path);
  }
  return paths.empty() ? Texts{section} : paths;
}

void translate_sources(Translation& keys, const Texts& paths, const std::string& first, const Builder& builder,
                       const std::string& key, const std::string& split_key) {
  Texts sources;
  std::vector<Value*> values;
  for (const std::string& path : paths) {
    gather_sources(keys, path, builder, sources, values);
    translate_packing(keys, path);
    if (path != first) check_alike(keys, path, first);
    Value& split = keys(path + ".split", "train").to(split_key);
    if (paths.size() > 1 &&
        (split.text().find('[') != std::string::npos || !split.is(keys(paths[0] + ".split").text())))
      split.refuse("the data sets of a list share one split, with no slice", split_key);
  }
  std::erase(sources, "");
  for (Value* value : values) value->to(key, sources);
}

void translate_subset(Translation& keys, const std::string& path, const Builder& builder) {
  if (is_file_type(keys(path + ".source"))) {
    for (const char* name : {".delimiter", ".sep"}) keys(path + name).to("data.delimiter");
    return;
  }
  if (builder.subset != nullptr) keys(path + "._component_").to("data.subset", builder.subset);
  for (const char* name : {".name", ".data_dir"}) keys(path + name).to("data.subset");
}

}  // namespace

void translate_torchtune_data(Translation& keys) {
  const Texts paths = parts_of(keys, "dataset");
  Value& component = keys(paths[0] + "._component_");
  const auto builder = std::ranges::find(builders(), component_name(component), &Builder::name);
  translate_tokenizer(keys);
  translate_length(keys, builder != builders().end() && std::string_view(builder->format) == "text");
  Value& interval = keys("run_val_every_n_steps").to("train.eval_every");
  keys.no_effect({"batch_size_val"}, "validation is divided as memory allows");
  if (builder == builders().end()) {
    Texts names;
    for (const Builder& other : builders()) names.emplace_back(other.name);
    component.refuse(
        fmt::format("choose from torchtune.datasets' {}, or give the rows as data.train", fmt::join(names, ", ")),
        "data.train");
    for (Value* value : keys.rest("dataset")) value->differs("it is not applied, as its data set is not offered");
    keys.no_effect({"dataset_val"}, "its data set is not offered");
    return;
  }
  translate_rows(keys, paths[0], *builder);
  translate_sources(keys, paths, paths[0], *builder, "data.train", "data.split");
  translate_subset(keys, paths[0], *builder);
  const Texts held_out = parts_of(keys, "dataset_val");
  if (interval.is_set() && keys(held_out[0] + "._component_").is_set())
    translate_sources(keys, held_out, paths[0], *builder, "data.validation", "data.validation_split");
  keys.no_effect({"dataset_val"}, "validation needs it and run_val_every_n_steps");
}

}  // namespace shardtune::recipe::foreign
