#pragma once

#include <string_view>

namespace shardtune::ops::tuned {

// The instruction set of the vector kernels: the CPU's best, or the one that SHARDTUNE_VECTORS names. The first call
// settles it.
std::string_view vector_instructions();

}  // namespace shardtune::ops::tuned
