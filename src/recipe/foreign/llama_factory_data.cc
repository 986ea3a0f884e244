// LLaMA-Factory's data sets, which its dataset_info.json describes.
#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "base/json.h"
#include "base/spelling.h"
#include "base/untrusted_json.h"
#include "data/text_tools.h"
#include "recipe/foreign/llama_factory.h"
#include "recipe/foreign/trainer.h"

namespace shardtune::recipe::foreign {
namespace {

constexpr const char* kInfo = "dataset_info";
constexpr const char* kUsualFolder = "data";
constexpr const char* kOnlyHub = "ONLINE";  // As dataset_dir, it makes each name a Hub id.
constexpr size_t kMostDataSets = 100;

fs::path info_file(const std::string& folder) { return fs::path(folder) / "dataset_info.json"; }

class FactoryDataSet {
 public:
  FactoryDataSet(Translation& keys, Value& list, const std::string& name, FactoryStage stage)
      : keys_(keys), path_(fmt::format("{}.{}", kInfo, name)) {
    source.named_by = {&list};
    read_place(list, name);
    read_rows();
    Value& formatting = own("formatting").or_else("alpaca");
    if (!formatting.is_among("alpaca sharegpt openai")) formatting.refuse("choose alpaca, sharegpt or openai");
    Value& ranking = own("ranking").or_else("false").honoured("it fits the stage");
    if (ranking.flag() != (stage == FactoryStage::kPairs) && !source.paths.empty())
      ranking.refuse("the stage dpo needs data sets with ranking, and the others need data sets without it");
    if (stage == FactoryStage::kText) {
      read_texts(formatting);
    } else {
      formatting.is("alpaca") ? read_alpaca(formatting) : read_chats(formatting);
      read_context(formatting, stage);
    }
    for (Value* value : among("columns.images columns.videos columns.audios"))
      value->only_off("only text is trained on");
    for (Value* value : among("columns tags")) value->no_effect("this formatting and stage do not use it");
    for (Value* value : among("ms_hub_url om_hub_url file_name file_sha1 folder"))
      value->no_effect("another key says where it is");
    for (Value* value : keys.rest(path_)) keys.unknown(*value, "LLaMA-Factory");
  }

  Source source;

 private:
  Value& own(const std::string& name) { return keys_(path_ + "." + name); }
  std::vector<Value*> among(std::string_view names) { return keys_.rest_among(names, path_); }

  void read_place(Value& list, const std::string& name) {
    const std::string folder = keys_("dataset_dir").text();
    Value& hub = own("hf_hub_url");
    Value& file = own("file_name");
    if (hub.is_set() || folder == kOnlyHub) {
      const std::string id = hub.is_set() ? hub.text() : name;
      Value& inside = own("folder");
      source.paths = {inside.is_set() ? start_of_files_in(id, "") + inside.text() : id};
      source.named_by.insert(source.named_by.end(), {&hub, &inside});
      source.set(own("subset"), "subset");
      source.set(own("split").or_else("train"), "split");
    } else if (file.is_set() && among("script_url cloud_file_name ms_hub_url om_hub_url").empty()) {
      const fs::path path = fs::path(folder) / file.text();
      std::error_code unreadable;
      // Every file of a folder is read, whatever its name.
      source.paths = {(fs::is_directory(path, unreadable) ? path / "*" : path).string()};
      source.named_by.push_back(&file);
      const std::string split = own("split").no_effect("a file has one split").text();
      if (split.ends_with(']')) source.set(own("split"), "split");
      own("subset").no_effect("a file has one subset");
    } else {
      const bool is_described = !keys_.all(path_).empty();
      list.refuse(is_described
                      ? fmt::format("{} is neither a file nor on the Hugging Face Hub; give it a file_name", name)
                      : fmt::format("{} is not there, or does not describe {}; set dataset_dir",
                                    info_file(folder).string(), name),
                  list.entry().path == "dataset" ? "data.train" : "data.validation");
      for (Value* value : among("script_url cloud_file_name split subset")) value->no_effect("it is not read");
    }
  }

  void read_rows() {
    Value& drawn = own("num_samples").no_effect("it is not set");
    Value& first = keys_("max_samples").no_effect("it is not set");
    Value& limit = drawn.is_set() && (!first.is_set() || drawn.number() < first.number()) ? drawn : first;
    if (drawn.is_set())
      drawn.differs("the first rows are taken, not random ones, and none twice; a mix's weight repeats rows");
    if (!limit.is_set()) return;
    const std::string split = source.text_of("split");
    if (split.ends_with(']')) {
      limit.refuse("the split has a slice already; keep one of the two");
    } else {
      source.set(limit, "split", fmt::format("{}[:{:.0f}]", split, limit.number()));
    }
  }

  void read_texts(Value& formatting) {
    const bool is_lines = own("file_name").text().ends_with(".txt");
    source.set(formatting, "format", is_lines ? "lines" : "text");
    if (!is_lines) source.set(own("columns.prompt").or_else("instruction"), "prompt");
    if (!formatting.is("alpaca"))
      formatting.refuse("the stage pt reads one column of texts; name it in columns.prompt");
  }

  void read_alpaca(Value& formatting) {
    source.set(formatting, "format", "prompt_answer");
    Value& prompt = own("columns.prompt");
    Value& query = own("columns.query").no_effect("it is not set");
    // Once any column is named, there is no input unless it is too.
    if (keys_.all(path_ + ".columns").empty()) query.or_else("input");
    source.set(prompt.or_else("instruction"), "prompt");
    if (query.is_set()) {
      for (Value* value : {&prompt, &query}) source.set(*value, "prompt", Texts{prompt.text(), query.text()});
    }
    source.set(formatting, "prompt_separator", "\\n");
    source.set(formatting, "empty_cells", "skip");
    if (!own("ranking").flag()) source.set(own("columns.response").or_else("output"), "answer");
    source.rename(own("columns.history"), {"history"});
  }

  void read_chats(Value& formatting) {
    source.set(formatting, "format", own("tags.role_tag").or_else("from").is("from") ? "sharegpt" : "messages");
    source.set(own("columns.messages").or_else("conversations"), "prompt");
    source.rename(own("tags.role_tag"), {"role", "from"});
    source.rename(own("tags.content_tag"), {"content", "value"});
    source.rename(own("tags.user_tag"), {"user", "human"});
    source.rename(own("tags.assistant_tag"), {"assistant", "gpt"});
    source.rename(own("tags.system_tag"), {"system"});
    source.rename(own("tags.observation_tag"), {"observation", "tool"});
    source.rename(own("tags.function_tag"), {"function_call"});
    if (formatting.is("openai")) formatting.differs("\"detailed thinking off\" is not added to the system text");
  }

  void read_context(Value& formatting, FactoryStage stage) {
    Value& system = own("columns.system");
    source.set(system, "system", system.is_set() ? system.text() : "none");
    source.rename(own("columns.tools"), {"tools"});
    Value& tag = own("columns.kto_tag");
    source.set(tag, "label", tag.is_set() ? tag.text() : "none");
    if (stage == FactoryStage::kUnpaired) {
      if (!tag.is_set() && !source.paths.empty())
        tag.refuse("the stage kto needs the labels' column; name it", "data.label");
      return;
    }
    if (tag.is_set()) tag.differs("the good answers are trained on, and the bad ones skipped");
    if (stage != FactoryStage::kPairs) return;
    source.set(formatting, "format", "preference");
    source.set(own("columns.chosen").or_else("chosen"), "answer");
    source.set(own("columns.rejected").or_else("rejected"), "rejected");
  }

  Translation& keys_;
  std::string path_;
};

std::vector<Source> read_list(Translation& keys, const std::string& key, FactoryStage stage) {
  Value& list = keys(key).no_effect("it is not set");
  const Texts names = listed_names(list.entry());
  if (names.size() > kMostDataSets)
    throw InputError("{} lists over {} data sets; put files in a folder", key, kMostDataSets);
  std::vector<Source> sources;
  for (const std::string& name : names) sources.push_back(FactoryDataSet(keys, list, name, stage).source);
  // Rows that are given in place of a data set that is not described are read by their own columns.
  std::erase_if(sources, [](const Source& source) { return source.paths.empty(); });
  return sources;
}

void translate_layout(Translation& keys, FactoryStage stage) {
  Value& length = keys("cutoff_len").or_else("2048");
  Value& packed = keys("packing").or_else(stage == FactoryStage::kText ? "true" : "false");
  for (Value* value : {&packed, &keys("neat_packing")}) {
    value->no_effect("samples are never padded");
    if (value->flag()) value->differs("a batch counts samples, not packs, so raise train.batch for steps as large");
  }
  if (stage == FactoryStage::kText) {
    if (packed.flag()) length.differs("a text is one sample, up to the model's context, and is not split into pieces");
    length.to("data.max_length", packed.flag() ? "auto" : length.text());
    return;
  }
  length.to("data.max_length").differs("a longer sample loses its end, not a part of both its prompt and its answer");
  Value& name = keys("template").no_effect("the model's own is used");
  if (name.is_among("chatml empty")) {
    name.to("data.template", name.is("empty") ? "none" : "chatml");
  } else if (name.is_set()) {
    use_own_template(name);
  }
  if (Value& system = keys("default_system"); system.is_set()) system.to("data.default_system", escaped(system.text()));
  Value& thinks = keys("enable_thinking").no_effect("the chat template decides");
  if (thinks.is_set() && !thinks.flag()) thinks.to("data.thinking").differs("a row's own reasoning is still trained");
  for (Value* value : keys.rest_among("tool_format preserve_thinking")) {
    value->no_effect("the chat template decides");
    if (!value->is_off()) value->differs("the chat template decides");
  }
  if (stage != FactoryStage::kChats) return;
  Value& prompts = keys("train_on_prompt");
  Value& history = keys("mask_history");
  for (Value* value : {&prompts, &history})
    value->to("data.train_on", prompts.flag() ? "all" : history.flag() ? "last_answer" : "answers");
}

void translate_factory_tokenizer(Translation& keys) {
  Texts added;
  const std::vector<Value*> lists = keys.rest_among("add_tokens add_special_tokens new_special_tokens");
  for (const Value* list : lists) std::ranges::copy(listed_names(list->entry()), std::back_inserter(added));
  for (Value* list : lists) list->to("data.added_tokens", added);
  keys("new_special_tokens_config").only_off("list the tokens in add_special_tokens instead");
  keys("split_special_tokens").only_off("a special token that a text spells out becomes that token; remove it");
  for (Value* value : keys.rest_among("use_fast_tokenizer resize_vocab init_special_tokens ignore_pad_token_for_loss"))
    value->no_effect("the tokenizer is read as it is saved, and new tokens get rows as needed");
}

void translate_order(Translation& keys, size_t data_sets) {
  Value& strategy = keys("mix_strategy").or_else("concat").honoured("an epoch takes each row once");
  if (data_sets > 1 && !strategy.is("concat"))
    strategy.refuse("choose concat, or give data.train as a mix, with a weight for each source", "data.train");
  if (Value& in_order = keys("disable_shuffling").no_effect("it is off"); in_order.flag())
    in_order.to("data.shuffle", "false");
  if (Value& streams = keys("streaming").no_effect("it is off"); streams.flag())
    streams.differs("all rows are fetched and tokenised before step 1");
  for (Value* value : keys.rest_among("interleave_probs buffer_size"))
    value->no_effect("each epoch is shuffled as a whole");
  for (Value* value : keys.rest_among("overwrite_cache preprocessing_* tokenized_path data_shared_file_system"))
    value->no_effect("samples are cached in shardtune's own way");
}

}  // namespace

Texts listed_names(const Entry& entry) {
  Texts names;
  for (const std::string& text : entry.texts) {
    for (const auto part : std::views::split(text, ','))
      names.emplace_back(data::trimmed(std::string_view(part.begin(), part.end())));
  }
  std::erase(names, "");
  return names;
}

void load_dataset_info(Settings& settings) {
  const Entry* folder = settings.find("dataset_dir");
  const fs::path file = info_file(folder != nullptr && !folder->texts.empty() ? folder->text() : kUsualFolder);
  if (std::error_code unreadable; !fs::is_regular_file(file, unreadable)) return;
  const Json info = read_settings(file);
  // Keys that are given beside the file win over it.
  std::vector<Entry> beside;
  for (const Entry* entry : settings.under(kInfo)) beside.push_back(*entry);
  for (const char* key : {"dataset", "eval_dataset"}) {
    const Entry* found = settings.find(key);
    const Entry list = found != nullptr ? *found : Entry();
    for (const std::string& name : listed_names(list)) {
      const std::string path = fmt::format("{}.{}", kInfo, name);
      if (info.contains(name)) settings.add({.path = path, .place = file.string()}, info.at(name));
      if (info.contains(name) || !settings.under(path).empty()) continue;
      Texts known;
      for (const auto& item : info.items()) known.push_back(item.key());
      throw InputError("{}: {} names {}, which {} does not describe; {}", list.place, key, data::excerpt(name),
                       file.string(),
                       known.empty() ? "add it there" : "the nearest is " + nearest_word(name.substr(0, 100), known));
    }
  }
  for (const Entry& entry : beside) settings.put(entry);
}

bool translate_llama_factory_data(Translation& keys, FactoryStage stage) {
  keys("dataset_dir").or_else(kUsualFolder).honoured("its dataset_info.json says what the names stand for");
  std::vector<Source> train = read_list(keys, "dataset", stage);
  const std::vector<Source> validation = read_list(keys, "eval_dataset", stage);
  Value& size = keys("val_size").no_effect("eval_dataset is validated on");
  const bool validates = !validation.empty() || hold_out(size, train);
  assign_sources(train, validation);
  translate_layout(keys, stage);
  translate_factory_tokenizer(keys);
  translate_order(keys, train.size());
  for (Value* value : keys.rest_among("template default_system tool_format enable_thinking preserve_thinking "
                                      "train_on_prompt mask_history max_samples"))
    value->no_effect("this stage does not use it");
  return validates;
}

}  // namespace shardtune::recipe::foreign
