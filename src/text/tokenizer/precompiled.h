#pragma once

#include "text/tokenizer/normalizer.h"

namespace shardtune::text::tokenizer {

// The step for {"type": "Precompiled"}: SentencePiece's table of replacements, most often NFKC with some cleaning.
// `charsmap` is the table in base64.
Normalizer::Step read_precompiled(const Field& charsmap);

}  // namespace shardtune::text::tokenizer
