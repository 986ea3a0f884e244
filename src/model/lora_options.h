#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardtune::model {

// The recipe's `lora` section.
struct LoraOptions {
  int64_t rank = 0;  // 0 trains all weights, unless `init` is set.
  double alpha = 0;
  std::vector<std::string> targets;  // Module names such as q_proj; empty means every linear layer but the head.
  std::string init;                  // A PEFT folder to start from, whose settings replace the above; or empty.
};

}  // namespace shardtune::model
