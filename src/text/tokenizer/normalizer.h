#pragma once

#include "text/tokenizer/stage.h"
#include "text/tokenizer/tracked_text.h"

namespace shardtune::text::tokenizer {

// Rewrites the text between added tokens, before it is split into words.
using Normalizer = Stage<TrackedText>;

Normalizer read_normalizer(const Field& field);

// The step for {"type": "Replace"}, which decoders have too.
Normalizer::Step read_replace(const Field& field);

}  // namespace shardtune::text::tokenizer
