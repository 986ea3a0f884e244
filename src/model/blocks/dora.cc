#include "model/blocks/dora.h"

#include <algorithm>

#include "model/blocks/lent_weight.h"
#include "model/blocks/norm.h"

namespace shardtune::model {
namespace {

using ops::DType;
using ops::Matrix;
using ops::Write;

constexpr int64_t kVectors = 3;

}  // namespace

DoraTable::DoraTable(const Architecture& model, ops::Kernels& kernels, ops::Arena& arena, int64_t tile_elements)
    : model_(model), kernels_(kernels) {
  if (!model.adapter || !model.adapter->dora) return;
  int64_t outputs = 0;  // Of a layer.
  int64_t widest = 0;
  int64_t tile = 0;
  for (const LinearPlan* linear : model.linears()) {
    if (linear->experts > 0) continue;
    outputs = std::max(outputs, linear->first_output + linear->outputs);
    widest = std::max(widest, linear->outputs);
    tile = std::max({tile, linear->inputs, std::min(tile_elements, linear->inputs * linear->outputs)});
  }
  table_ = arena.matrix(kVectors * std::ssize(model.layers), outputs, DType::kF32);
  minus_ones_ = constant_vector(kernels, arena, widest, DType::kF32, -1);
  tile_ = arena.matrix(1, tile, DType::kF32);
  factor_ = arena.matrix(widest, model.adapter->rank, DType::kF32);
}

void DoraTable::refresh(int64_t layer, const unit::UnitView& view) const {
  for (const BlockPlan& block : model_.layers[layer].blocks) {
    for (const LinearPlan& linear : block.linears) refresh(linear, view, of(layer));
  }
}

void DoraTable::refresh(const LinearPlan& linear, const unit::UnitView& view, const DoraScales& of_layer) const {
  for (const Projection& projection : linear.projections) {
    if (projection.magnitude == kAbsent) continue;
    const DoraScales scales = of_layer.columns(linear.first_output + projection.first_output, projection.outputs);
    measure_rows(projection, linear, view, scales.norms.shaped(projection.outputs, 1));
    kernels_.divide(view.parameters[projection.magnitude].weight, scales.norms, scales.gains, Write::kOverwrite);
    kernels_.copy(scales.gains, scales.excess);
    kernels_.copy(minus_ones_.col_range(0, projection.outputs), scales.excess, Write::kAdd);
  }
}

DoraScales DoraTable::of(int64_t layer) const {
  const Matrix rows = table_.row_range(kVectors * layer, kVectors);
  return {rows.row_range(0, 1), rows.row_range(1, 1), rows.row_range(2, 1)};
}

void DoraTable::measure_rows(const Projection& projection, const LinearPlan& linear, const unit::UnitView& view,
                             const Matrix& norms) const {
  const Matrix& weight = decoded(kernels_, view.parameters[projection.weight]);
  const Matrix& a = view.parameters[projection.lora_a].weight;  // [rank, inputs]
  const Matrix b = factor_.top(projection.outputs);             // [outputs, rank]
  kernels_.copy(view.parameters[projection.lora_b].weight, b);
  const int64_t height = tile_.cols / linear.inputs;
  for (int64_t first = 0; first < projection.outputs; first += height) {
    const Matrix tile = tile_.shaped(std::min(height, projection.outputs - first), linear.inputs);
    projection.transposed ? kernels_.transpose(weight.col_range(first, tile.rows), tile)
                          : kernels_.copy(weight.row_range(first, tile.rows), tile);
    kernels_.matmul(b.row_range(first, tile.rows), a, tile, Write::kAdd, linear.lora_scale);
    kernels_.row_norms(tile, norms.row_range(first, tile.rows));
  }
}

}  // namespace shardtune::model
