#pragma once

#include "recipe/foreign/settings.h"

namespace shardtune::recipe::foreign {

// Replaces OmegaConf's ${a.b} and ${oc.env:NAME,default}. Alone, a reference may stand for a list or a section.
// Throws InputError for one that leads nowhere, back to itself, or through more than kDeepest others.
void resolve_references(Settings& settings);

}  // namespace shardtune::recipe::foreign
