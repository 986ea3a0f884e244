#pragma once

#include <vector>

#include "text/tokenizer/stage.h"
#include "text/tokenizer/tracked_text.h"

namespace shardtune::text::tokenizer {

// A text cut into words, which no token crosses.
struct Words {
  TrackedText text;
  std::vector<TextSpan> spans;  // In `text`, in order, and none empty.
};

struct PreTokenizer {
  Stage<Words> split;
  bool reads_origins = false;  // If so, the text must be tracked even when nobody wants spans.
};

PreTokenizer read_pre_tokenizer(const Field& field);

}  // namespace shardtune::text::tokenizer
