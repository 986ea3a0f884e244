#pragma once

#include <optional>

#include "data/encode/row_encoder.h"

// What sets KTO's samples apart from those of other answers. They follow TRL's KTOTrainer: a sample is a prompt and a
// completion, and all of the completion is trained. Errors leave the place to the caller.
namespace shardtune::data {

// Without a template, a prompt and its answer are tokenised as one text. Nothing for any other chat.
std::optional<LabelledTokens> as_one_text(const Json& messages, const ChatFormat& format);

// A row of prompt_ids and completion_ids.
EncodedRow encode_completion_ids(const Json& cells, const Columns& columns);

// Gives the row's answer its label, or both answers of a preference theirs, and trains each to its last token.
void finish_unpaired(EncodedRow& encoded, const Json& cells, const Columns& columns, const ChatFormat& format);

}  // namespace shardtune::data
