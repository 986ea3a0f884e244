#pragma once

#include <optional>
#include <string>

#include "model/architecture.h"

namespace shardtune::model {

// Why the rows with which samples start alike would differ between them, as a clause for the user. If there is no
// reason, micro-batches may have branches: see ops::Segment. No text is longer than `longest_text`.
std::optional<std::string> why_no_shared_prefixes(const Architecture& model, int64_t longest_text,
                                                  bool balances_experts);

}  // namespace shardtune::model
