#pragma once

#include <functional>
#include <map>
#include <string>

#include "export/adapter_tensors.h"
#include "export/tensor_plan.h"

namespace shardtune::exporting {

// Checks what an adapter has for one matrix, and adds it to that one's plan.
using ApplyChanges = std::function<void(const Changes&, TensorPlan&)>;

// Cuts what an adapter has for stacks of experts into what it has for each matrix of the base's, and applies that.
// A fused stack's plan gets those matrices as its parts. Throws InputError for shapes that do not fit.
void plan_experts(const std::map<std::string, StackChanges>& stacks, const BaseNames& names, const std::string& adapter,
                  const ApplyChanges& apply, std::map<std::string, TensorPlan>& plans);

}  // namespace shardtune::exporting
