#pragma once

#include <cstdint>

namespace shardtune::recipe {

// As `data.max_length`, it stands for no limit.
inline constexpr int64_t kAnyLength = 1 << 20;

}  // namespace shardtune::recipe
