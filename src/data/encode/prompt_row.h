#pragma once

#include "data/encode/row_encoder.h"

namespace shardtune::data {

// A row as a prompt to complete: the tokens of its question, none of them trained, and the Prompt for the rewards.
EncodedRow encode_prompt(Row& row, const Columns& columns, const DataOptions& options, const ChatFormat& format);

}  // namespace shardtune::data
