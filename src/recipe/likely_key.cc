// Which key a name that is none was meant to be. No suggestion is better than an unrelated one.
#include <absl/strings/ascii.h>

#include <algorithm>
#include <map>

#include "base/spelling.h"
#include "recipe/schema.h"

namespace shardtune::recipe {
namespace {

// What people who know other trainers write, beside each key's own `known_as`.
const std::map<std::string_view, std::vector<std::string>>& usual_names() {
  static const std::map<std::string_view, std::vector<std::string>> names = {
      {"model", {"base_model", "model_name", "model_id", "model_path", "model_name_or_path"}},
      {"output", {"out", "out_dir", "save_dir"}},
      {"data.train", {"data", "datasets", "dataset_name", "data_path", "train_data", "train_file", "train_dataset"}},
      {"data.validation", {"val", "valid", "val_data", "eval_data", "eval_dataset", "validation_file", "val_set_size"}},
      {"data.max_length", {"max_len", "max_seq_length", "seq_len", "sequence_len", "cutoff_len", "block_size"}},
      {"train.epochs", {"num_epochs", "n_epochs", "max_epochs"}},
      {"train.steps", {"num_steps", "iters"}},
      {"train.batch", {"bs", "global_batch_size", "train_batch_size", "per_device_train_batch_size"}},
      {"train.micro_batch_tokens", {"micro_batch", "micro_batch_size", "gradient_accumulation_steps"}},
      {"train.precision", {"bf16", "fp32", "int8", "dtype", "torch_dtype", "mixed_precision"}},
      {"train.recompute", {"activation_checkpointing"}},
      {"train.clip", {"grad_clip", "gradient_clipping", "clip_grad_norm"}},
      {"train.eval_every", {"eval_steps", "eval_interval"}},
      {"objective.name", {"objective"}},
      {"optimizer.name", {"optimizer", "optim"}},
      {"optimizer.betas", {"beta1", "beta2", "adam_beta1", "adam_beta2"}},
      {"optimizer.eps", {"epsilon", "adam_epsilon"}},
      {"optimizer.weight_decay", {"wd"}},
      {"optimizer.schedule", {"scheduler", "lr_scheduler", "lr_scheduler_type"}},
      {"optimizer.warmup_steps", {"warmup"}},
      {"lora.rank", {"lora", "use_lora", "use_peft"}},
      {"lora.init", {"adapter", "adapter_path"}},
      {"lora.quantize", {"qlora", "nf4", "load_in_4bit", "quantization"}},
      {"eval.patience", {"early_stopping", "early_stopping_patience"}},
      {"report.to", {"wandb", "mlflow", "logger"}},
      {"parallel.sharding", {"fsdp", "zero", "zero_stage"}},
      {"parallel.memory_limit", {"memory", "max_memory"}},
      {"checkpoint.every", {"save_every"}},
      {"checkpoint.keep", {"save_total_limit"}},
      {"checkpoint.resume", {"resume_from_checkpoint"}},
  };
  return names;
}

// Such a word says nothing outside its own section.
bool needs_section(std::string_view leaf) {
  return leaf == "name" || leaf == "to" || leaf == "id" || leaf == "every" || leaf == "keep" || leaf == "init";
}

// The ways to write some keys, without a dot.
class Spellings {
 public:
  // Of one section, or with none of all.
  explicit Spellings(std::string_view section) {
    for (const Key& key : keys()) {
      if (!section.empty() && key.section() != section) continue;
      std::vector<std::string> names = key.known_as;
      if (!section.empty() || !needs_section(key.leaf())) names.emplace(names.begin(), key.leaf());
      if (usual_names().contains(key.name)) std::ranges::copy(usual_names().at(key.name), std::back_inserter(names));
      for (const std::string& name : names) add(name, key);
    }
  }

  const Key* exactly(const std::string& word) const { return owners_.contains(word) ? owners_.at(word) : nullptr; }

  // Among short words, one edit is another word.
  const Key* nearly(const std::string& word) const {
    const std::string near = near_word(word, words_).value_or("");
    return near.size() > 3 && absl::ascii_tolower(near.front()) == word.front() ? exactly(near) : nullptr;
  }

 private:
  void add(const std::string& name, const Key& key) {
    if (owners_.emplace(name, &key).second) words_.push_back(name);
  }

  std::vector<std::string> words_;  // In the keys' order, as the first wins a tie.
  std::map<std::string, const Key*> owners_;
};

std::string section_meant_by(const std::string& word) {
  std::vector<std::string> sections;
  for (const Key& key : keys()) sections.emplace_back(key.section());
  return word == "training" ? "train" : near_word(word, sections).value_or("");
}

}  // namespace

const Key* likely_key(std::string_view name) {
  std::string word = absl::AsciiStrToLower(name);
  std::ranges::replace(word, '-', '_');
  const Spellings all("");
  if (const Key* key = all.exactly(word)) return key;

  // lora.rnak, and lora_rank too.
  const size_t cut = word.find(word.find('.') == std::string::npos ? '_' : '.');
  const std::string leaf = cut == std::string::npos ? "" : word.substr(cut + 1);
  const std::string section = leaf.empty() ? "" : section_meant_by(word.substr(0, cut));
  if (!section.empty()) {
    const Spellings own(section);
    const std::string joined = section + "_" + leaf;
    for (const Key* key : {own.exactly(leaf), all.exactly(joined), own.nearly(leaf)}) {
      if (key != nullptr) return key;
    }
  }
  if (!leaf.empty() && word[cut] == '.') {
    word[cut] = '_';
    for (const Key* key : {all.exactly(word), all.exactly(leaf)}) {
      if (key != nullptr) return key;
    }
    return all.nearly(leaf);
  }
  return all.nearly(word);
}

}  // namespace shardtune::recipe
