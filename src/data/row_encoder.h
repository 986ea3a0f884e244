#pragma once

#include "base/json_fwd.h"
#include "data/chat_format.h"
#include "data/columns.h"

namespace shardtune::data {

struct EncodedRow {
  LabelledTokens tokens;    // Not yet cut to max_length.
  LabelledTokens rejected;  // Only of a preference.
  std::string label;        // Only for a head, and then empty if the row has none.
  bool has_empty_answer = false;
  bool has_empty_prompt = false;
  bool lost_tool_calls = false;
};

// Checks and tokenises one row. Throws an InputError that leaves the place to the caller.
EncodedRow encode_row(const Json& row, const Columns& columns, const ChatFormat& format);

}  // namespace shardtune::data
