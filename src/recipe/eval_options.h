#pragma once

namespace shardtune::recipe {

// The recipe's `eval` section.
struct EvalOptions {};

}  // namespace shardtune::recipe
