#pragma once

#include <nlohmann/json_fwd.hpp>

namespace shardtune {

// Keeps keys in file order, which chat templates can see. Looking a key up is linear: read objects with thousands of
// keys as nlohmann::json instead.
using Json = nlohmann::ordered_json;

}  // namespace shardtune
