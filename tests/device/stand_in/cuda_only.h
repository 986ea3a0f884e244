#pragma once

#include <ATen/core/stack.h>

#include <string>

namespace shardtune::stand_in {

// Refuses what CUDA's form of the operator would, and runs it on host tensors if there is no CPU form. Returns whether
// it did, leaving the results in place of the arguments.
bool run_cuda_only(const std::string& name, torch::jit::Stack& stack);

}  // namespace shardtune::stand_in
