#pragma once

#include <string>

#include "recipe/foreign/translation.h"

// The keys of TRL's GRPOConfig, which TRL's own configs have at the top and Axolotl's under `trl`.
namespace shardtune::recipe::foreign {

// `prefix` comes before each name, as in "trl.". Leaves `beta` and the batch to the caller, and returns the key with
// the number of completions for a prompt.
Value& translate_grpo(Translation& keys, const std::string& prefix);

// For the key that names rows which TRL reads by their shape: texts as they are, and messages through the template.
void note_plain_texts(Value& rows);

}  // namespace shardtune::recipe::foreign
