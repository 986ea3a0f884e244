#pragma once

#include "ops/tuned/panel_matmul.h"

// Large fp32 matmuls that leave a part of the work to the vector adders, on CPUs where those would stand idle.
//
// An element's error is a few roundings of its row's norm times its column's, whereas a plain sum's follows
// the terms themselves. That suits activations times a weight, and not a weight's gradient, each element of which
// the optimizer scales up by itself. An element's bits depend on neither the threads nor the other rows and columns.
// A row or column of zeros gives zeros, and one that is not finite gives results that are not.
namespace shardtune::ops::tuned {

// Whether this CPU, and the weight's size, make it faster than the plain panels for a training batch.
bool gains_by_winograd(const MatmulCall& call);

// Needs AVX2, and a left operand that is not transposed.
void multiply_by_winograd(const MatmulCall& call, Scratch& per_thread);

}  // namespace shardtune::ops::tuned
