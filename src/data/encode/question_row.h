#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/encode/row_encoder.h"

namespace shardtune::data {

// How a model is asked, beside the data options that it was trained with.
struct Asking {
  std::optional<std::string> system;  // In place of any other system text.
  bool is_raw = false;                // Each text is to be continued, with no template.
  bool head_reads_chats = false;      // So a text is a user's message to it.
};

// What a model reads before it answers a row, or what its head reads: the start of the row's sample, never cut.
struct Question {
  std::vector<TokenId> tokens;  // None if the row has no text.
  bool continues = false;       // The answer is the rest of the same text.
};

// A question with what it was made of.
struct Asked {
  Question question;
  Chat chat;                        // Null messages if the row is no chat.
  std::optional<std::string> text;  // The prompt, if the row has it as a text and has no earlier turns.
  Json answers;  // The assistant's messages that end the row's chat, and are no part of the question.
};

// `columns` are from choose_question_columns. Throws an InputError that leaves the place to the caller.
Asked ask_row(Row& row, const Columns& columns, const DataOptions& options, const Asking& asking,
              const ChatFormat& format);

}  // namespace shardtune::data
