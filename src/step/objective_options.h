#pragma once

namespace shardtune::step {

// The recipe's `objective` section.
struct ObjectiveOptions {};

}  // namespace shardtune::step
