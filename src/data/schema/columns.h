#pragma once

#include <array>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "data/options.h"
#include "data/read/numbers.h"

// What a row means. The files of this folder find a file's format and columns, and turn the shapes that other tools
// give to chats, preferences and labels into one. They take rows from read/, and know nothing of templates.
namespace shardtune::data {

// Columns that add to a chat in every format.
inline constexpr std::array kChatColumns = {"history",   "tools",           "functions",        "chat_template_kwargs",
                                            "documents", "enable_thinking", "reasoning_content"};

// A file's format and the columns that it takes, as the file spells them.
struct Columns {
  Format format = Format::kAuto;
  Task task = Task::kAuto;  // kPrompts or kUnpaired, if task_columns.h chose them.
  std::string input;        // The prompt, the text, the messages or the input ids. A preference may have none.
  std::vector<std::string> more_inputs;  // Further columns of the prompt, or Alpaca's input.
  std::string answer;                    // In prompt_answer, and the chosen one in preference.
  std::string expected;                  // Of a prompt, if a column or a member of one has its answer.
  std::string rejected;
  std::string rejected_prompt;
  std::vector<std::string> labels;         // Only for a head.
  std::vector<DecimalMark> decimal_marks;  // One for each, in a regression.
  std::string system;                      // Rows may lack it, like the next ones.
  std::string context;
  std::string verdict;                     // Whether the answer is a good one.
  std::vector<std::string> verdict_names;  // What its numbers stand for, if the file says so.
  std::vector<std::string> ignored;        // The first row's other columns, unless the format has a use for them.
  bool holds_ids = false;                  // And so needs no tokenizer.
  bool input_was_named = false;
  bool answer_was_named = false;
  bool are_chosen_from_text = false;  // By name, among the cells of a CSV file or a workbook, which are all text.
  bool are_lines = false;             // Of a text file, which has no columns but the one that its reader makes.
  bool has_system = false;            // The first row has that column.
  bool may_be_alpaca = false;         // Though it is read as prompt_answer so far.
  bool writes_tool_calls = false;     // The template does.
};

// Settles whatever `options` leaves to `auto`, from the file's first row. If a column is missing or there is more than
// one way to read the file, throws an InputError with the file's columns and the overrides to choose from.
Columns choose_columns(const std::string& file, const Json& first_row, const DataOptions& options);

// The same for rows that are to be answered or labelled, and so need no answer and no label.
Columns choose_question_columns(const std::string& file, const Json& first_row, const DataOptions& options);

std::string format_name(Format format);

}  // namespace shardtune::data
