#pragma once

#include "ops/kernels.h"
#include "ops/trees.h"

// The kernels that mix tokens, for segments with branches, by way of the same kernels for those without. Each segment
// gets a copy of what it reads of its ancestors, and the gradients of a row's copies are summed in fp32.
namespace shardtune::ops::portable {

// Only the keys and values are copied, so no query is computed twice.
void attend_unfolded(Kernels& kernels, const Attention& call);
void attend_unfolded_backward(Kernels& kernels, const Attention& call, const AttentionGradients& grads);

// Only the few rows that the taps reach.
void convolve_unfolded(Kernels& kernels, const Convolution& call);
void convolve_unfolded_backward(Kernels& kernels, const Convolution& call, const ConvolutionGradients& grads);

// Each branch scans its ancestors again. One graph for a whole tree would hold a state for every short branch at once.
void scan_unfolded(Kernels& kernels, const Recurrence& call);
void scan_unfolded_backward(Kernels& kernels, const Recurrence& call, const RecurrenceGradients& grads);

}  // namespace shardtune::ops::portable
