#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardtune::data {

enum class Format { kAuto, kText, kPromptAnswer, kMessages, kTokens, kPreference, kAlpaca, kShareGpt, kLines };

// What the objective needs of a row.
enum class Task {
  kAuto,
  kNextToken,
  kPreference,
  kClass,
  kNumber,
  kClasses,
  kPrompts,   // A prompt for the model to complete, and the row for the rewards.
  kUnpaired,  // A prompt and one answer, which is desirable or not.
};

// Whether a head learns it.
constexpr bool is_labelled(Task task) {
  return task == Task::kClass || task == Task::kNumber || task == Task::kClasses;
}

enum class TrainOn { kAnswers, kLastAnswer, kAll };

// The texts around a chat's parts, with their backslash escapes still in them.
struct Markers {
  bool has_texts() const { return !(system_start + prompt_start + answer_start).empty(); }
  bool has_eos_after(std::string_view part) const {
    return eos_after.empty() ? part == "answer"
                             : std::find(eos_after.begin(), eos_after.end(), part) != eos_after.end();
  }

  std::string system_start;
  std::string prompt_start;
  std::string answer_start;
  std::vector<std::string> eos_after;
  std::optional<bool> prefix_space;  // Whether the tokenizer puts a space before a text, if not as its files say.
};

struct DataOptions;

// One entry of a mix, beside its path.
struct MixEntry {
  std::string text;  // As a recipe has it, path included.
  double weight = 1;
  std::function<void(DataOptions&)> apply;  // Sets its own keys. Null if it has none.
};

// The recipe's `data` section. An empty text or list is auto, or none. Whatever changes the samples must also go into
// cache_key.cc.
struct DataOptions {
  bool is_labelled() const { return data::is_labelled(task); }
  int64_t length_limit() const { return max_length.value_or(context); }
  int64_t prompt_limit() const { return std::min(length_limit(), context - 1); }  // A completion needs room.
  // Of a file that is one text. Nothing is lost between its pieces, and long ones would cost memory and steps.
  int64_t piece_length() const { return max_length.value_or(std::min<int64_t>(context, 2048)); }
  bool has_validation_files() const { return !validation.empty() || !validation_split.empty(); }
  std::string id_column() const { return id.empty() ? "id" : id; }

  std::vector<std::string> train;
  std::vector<std::string> validation;
  std::vector<MixEntry> mix;  // One for each of `train`, or none.
  std::vector<MixEntry> validation_mix;
  double validation_fraction = 0;  // The share of `train` to hold out instead, or 0.
  bool holds_out_singly = false;
  std::string split;
  std::string validation_split;
  std::string subset;
  std::string sheet;

  std::string encoding;
  std::string delimiter;
  bool keeps_line_breaks = false;

  Format format = Format::kAuto;
  std::vector<std::string> prompt;  // Columns, like the next ones.
  std::string answer;
  std::string rejected;
  std::string rejected_prompt;
  std::string label;
  std::vector<std::string> more_labels;
  std::string system;  // Or "none".
  std::string parent;
  std::string id;
  bool only_leaves = false;
  double skip_parent = 0;  // Probabilities.
  double random_parent = 0;
  std::vector<std::string> rename;  // Each is OLD=NEW, like the next.
  std::vector<std::string> replace;
  bool skips_empty_cells = false;
  std::string prompt_separator = R"(\n\n)";
  std::string system_prompt;
  std::string default_system;  // Or "none".

  std::string chat_template = "auto";  // auto, none, a built-in name or a .jinja file.
  std::string date;
  std::optional<bool> thinking;
  bool tools_as_text = false;
  Markers markers;
  TrainOn train_on = TrainOn::kAnswers;
  bool ignores_weights = false;
  std::optional<int64_t> max_length;
  bool keeps_end = false;
  bool skip_empty = true;

  bool shuffle = true;
  bool drop_last = false;
  std::optional<int64_t> epoch_steps;

  Task task = Task::kAuto;             // Follows `objective.name`.
  std::vector<std::string> classes;    // Those of the model's head, if it has one.
  int64_t padding_id = -1;             // A head reads the last token that is not this one, as in transformers.
  int64_t context = 1 << 20;           // The most tokens that the model was made for.
  std::optional<uint64_t> chain_seed;  // Turns skip_parent and random_parent on.
  std::vector<uint64_t> held_out;      // Sorted families, of which none may be a random parent.
  bool may_lack_context = false;       // A validation file needs neither the system nor the parent column.
  bool prefers_alpaca = false;         // Other rows of the run have an input beside their instruction.
  bool may_lack_answers = false;       // With kNextToken, files of prompts alone give a set of kPrompts.
};

}  // namespace shardtune::data
