#pragma once

#include <optional>
#include <string>

#include "export/base_names.h"
#include "export/peft_config.h"
#include "export/stored_tensor.h"

namespace shardtune::exporting {

// If the adapter is a classifier's, and the base of a family that shardtune knows, makes `base` and its `config` those
// of a ...ForSequenceClassification with the adapter's head. Returns the type in which to store that head.
std::optional<std::string> take_score_head(const Source& adapter, const PeftConfig& peft, const BaseNames& names,
                                           Source& base, Json& config);

}  // namespace shardtune::exporting
