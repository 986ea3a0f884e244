#pragma once

#include "data/encode/chat_format.h"
#include "data/prompt.h"
#include "data/read/table.h"
#include "data/schema/columns.h"
#include "data/schema/row_chat.h"

// Rows as token ids and labels. The files of this folder apply a chat template, or a format that stands in for one, and
// work out which tokens are trained: the loss mask.
namespace shardtune::data {

struct EncodedRow {
  LabelledTokens tokens;                // Not yet cut to max_length.
  std::vector<LabelledTokens> earlier;  // Samples that come before that one.
  LabelledTokens rejected;              // Only of a preference.
  std::string label;                    // A class, or the word that calls an unpaired answer good or bad.
  std::vector<float> targets;           // Or numbers, or 0 and 1 for each of several classes or for that answer.
  std::optional<Prompt> prompt;
  std::string system;  // The text that opens a chat, if any does.
  std::optional<bool> thinking;
  uint64_t opening = 0;  // A hash of all that comes before the first answer.
  uint64_t prompts = 0;  // And of all that is no answer, in a chat.
  bool is_chat = false;
  bool has_empty_answer = false;
  bool has_empty_prompt = false;
  bool has_context = false;
  bool is_bad_answer = false;
  bool has_tool_calls_as_text = false;
};

// Checks and tokenises one row. Throws an InputError that leaves the place to the caller.
EncodedRow encode_row(Row& row, const Columns& columns, const DataOptions& options, const ChatFormat& format);

// Tokenises a chat, of which data.train_on decides what is trained, though only among the last `trained` messages.
EncodedRow encode_chat(Chat chat, const DataOptions& options, const ChatFormat& format,
                       std::optional<size_t> trained = std::nullopt);

uint64_t hash_of(std::span<const TokenId> ids);

// A hash of a chat's messages before its first answer, or of all that are no answers. Capitals and the spaces around
// it do not make a prompt another.
uint64_t opening_of(const Json& messages, bool with_later_prompts = false);

}  // namespace shardtune::data
