#pragma once

#include <string>
#include <vector>

#include "text/tokenizer/stage.h"

namespace shardtune::text::tokenizer {

// Turns tokens, as the vocabulary spells them, into pieces of valid UTF-8 that make the text when joined.
using Decoder = Stage<std::vector<std::string>>;

Decoder read_decoder(const Field& field);

}  // namespace shardtune::text::tokenizer
