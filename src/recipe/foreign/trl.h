#pragma once

#include "recipe/foreign/translation.h"

namespace shardtune::recipe::foreign {

// A config of TRL's command line for GRPO or KTO, or of its ORPO script. `objective.name` may be among the keys.
void translate_trl(Translation& keys, int ranks);

}  // namespace shardtune::recipe::foreign
