#pragma once

#include <string>
#include <string_view>

#include "export/model_plan.h"

namespace shardtune::exporting {

// The last part of a folder's path or of a Hub id, which tells nothing of the machine that it was on.
std::string short_name(const std::string& name);

// A README.md with the Hub's metadata. The base's licence is carried over from its own card.
std::string model_card(const ModelInputs& inputs, const ModelPlan& plan);

// The same for a result that leaves as it was saved. `evaluation` is as in ModelInputs.
std::string brief_card(const Origin& origin, bool is_adapter, const std::string& evaluation);

// Whether it is a brief card that nobody has edited. Such a card ends with a hash of the rest.
bool is_untouched_card(std::string_view text);

}  // namespace shardtune::exporting
