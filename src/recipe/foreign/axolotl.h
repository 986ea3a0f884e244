#pragma once

#include "recipe/foreign/translation.h"

namespace shardtune::recipe::foreign {

enum class AxolotlRows { kAnswers, kPairs, kUnpaired, kPrompts };

void translate_axolotl(Translation& keys, int ranks);

// Its `rl`. Returns what that needs of a row.
AxolotlRows translate_axolotl_loss(Translation& keys);

// Its data sets, templates and tokenizer. Returns whether any rows are kept for validation.
bool translate_axolotl_data(Translation& keys, AxolotlRows rows);

}  // namespace shardtune::recipe::foreign
