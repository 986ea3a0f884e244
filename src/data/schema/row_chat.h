#pragma once

#include <string>

#include "data/options.h"
#include "data/read/table.h"
#include "data/schema/chat_cell.h"
#include "data/schema/columns.h"
#include "text/tokenizer.h"

namespace shardtune::data {

struct Chat {
  Json messages;
  Json variables;  // For the template.
  bool has_tools_as_text = false;
};

// A row's columns as the turns of a chat. Errors are InputErrors that leave the place to the caller.
class RowChat {
 public:
  RowChat(const Row& row, const Columns& columns, const DataOptions& options)
      : row_(row), columns_(columns), options_(options), reader_(options, columns.writes_tool_calls) {}

  // The prompt's columns joined after any context, or in Alpaca's words.
  std::string prompt_text() const { return prompt_in(row_.cells, columns_.input); }

  // The exchanges of the row's ancestors and its history, then its own prompt, which is in `column` and may be
  // messages.
  Json turns_before_answer(const std::string& column);
  bool has_prompt_messages() const { return has_prompt_messages_; }

  // The messages in `column`, or its text as an answer.
  Json answer_in(const std::string& column);

  // Whether a column has a system text or a context, for which a format without turns has no place.
  bool has_preamble() const { return !context_in(row_.cells).empty() || !system_in(row_.cells).empty(); }

  // A column that holds all turns.
  Json whole_chat();

  void add_context(Json& messages) const;

  // Adds the system text and the template's variables, and applies data.replace.
  Chat complete(Json messages, const text::Tokenizer& tokenizer) const;

 private:
  std::string prompt_in(const Json& cells, const std::string& column) const;
  std::string context_in(const Json& cells) const;
  std::string system_in(const Json& cells) const;
  void add_history(Json& messages) const;
  void add_system_turn(Json& messages) const;
  Json variables(const text::Tokenizer& tokenizer) const;
  void settle_tools(Chat& chat) const;

  const Row& row_;
  const Columns& columns_;
  const DataOptions& options_;
  ChatReader reader_;
  bool has_prompt_messages_ = false;
};

// Whether the row's label says so, and the answer is therefore not to be trained.
bool is_bad_answer(const Json& cells, const Columns& columns, const DataOptions& options);

// `text` after data.replace.
std::string with_replacements(std::string text, const DataOptions& options);

}  // namespace shardtune::data
