#include "model/blocks/layer_embeddings.h"

#include <cmath>
#include <numbers>

namespace shardtune::model {
namespace {

using ops::Matrix;
using ops::Write;

constexpr float kRootOfHalf = std::numbers::sqrt2_v<float> / 2;

// Looks up the tokens that some rows of a table are for.
class TableRows final : public Block {
 public:
  TableRows(const Module& rows, Side looked_up, int64_t padding_id)
      : first_id_(rows.first_slice),
        padding_id_(padding_id),
        table_(declare_weight(rows)),
        looked_up_(declare_side(std::move(looked_up))) {}

  bool reads_stream() const override { return false; }

  void forward(const BlockCall& call, const Matrix& /*out*/) const override {
    if (!call.is_recomputation)
      call.kernels().gather_rows(call.weight(table_).weight, first_id_, call.ids, call.side(looked_up_));
  }

  void backward(const BlockCall& call, const StreamGradients& /*grads*/) const override {
    const Matrix grad = call.gradient_to_add_to(call.weight(table_));
    if (!grad) return;
    call.kernels().scatter_add_rows(call.side_gradient(looked_up_), call.ids, first_id_, grad);
    if (padding_id_ >= first_id_ && padding_id_ < first_id_ + grad.rows)
      call.kernels().zero(grad.row_range(padding_id_ - first_id_, 1));
  }

 private:
  int64_t first_id_;
  int64_t padding_id_;
  WeightId table_;
  SideId looked_up_;
};

// Adds the stream's part to what was looked up.
class LayerEmbeddingSum final : public ResidualBlock {
 public:
  LayerEmbeddingSum(const LayerEmbeddingSettings& settings, Side looked_up, Side embeddings)
      : ResidualBlock(settings.projection.inputs(), {}),
        table_scale_(std::sqrt(static_cast<float>(settings.norm.width)) * kRootOfHalf),
        projection_scale_(1 / std::sqrt(static_cast<float>(settings.projection.inputs()))),
        projection_(declare_linear({settings.projection})),
        norm_(declare_norm(settings.norm)),
        looked_up_(declare_side(std::move(looked_up))),
        embeddings_(declare_side(std::move(embeddings))),
        projected_(reserve(Buffer::Use::kSaved, settings.projection.outputs(), Buffer::Type::kFp32)),
        work_(reserve(Buffer::Use::kScratch, settings.projection.outputs(), Buffer::Type::kFp32)),
        grad_projected_(reserve(Buffer::Use::kBackwardScratch, settings.projection.outputs())) {}

 private:
  void branch(const BlockCall& call, const Matrix& /*out*/, Write /*write*/) const override {
    ops::Kernels& kernels = call.kernels();
    const Matrix projected = call.buffer(projected_);
    const Matrix sum = call.buffer(work_);
    call.linear(projection_).forward(branch_input(call), projected, Write::kOverwrite);
    scale_values(kernels, projected, projection_scale_, projected);
    if (call.is_recomputation) return;
    call.norm(norm_).forward(as_rows_of(projected, norm_.width), as_rows_of(sum, norm_.width));
    scale_values(kernels, call.side(looked_up_), table_scale_ / kRootOfHalf, sum, Write::kAdd);
    scale_values(kernels, sum, kRootOfHalf, call.side(embeddings_));
  }

  void branch_backward(const BlockCall& call, const Matrix& /*grad_out*/, const Matrix& grad_in) const override {
    ops::Kernels& kernels = call.kernels();
    const Matrix grad = call.side_gradient(embeddings_);
    const Matrix grad_scaled = call.buffer(work_);
    scale_values(kernels, grad, table_scale_, call.side_gradient(looked_up_), Write::kAdd);
    scale_values(kernels, grad, kRootOfHalf, grad);
    kernels.zero(grad_scaled);
    call.norm(norm_).backward(as_rows_of(call.buffer(projected_), norm_.width), as_rows_of(grad, norm_.width),
                              as_rows_of(grad_scaled, norm_.width), call.grad_write);
    scale_values(kernels, grad_scaled, projection_scale_, call.buffer(grad_projected_));
    call.linear(projection_).backward(branch_input(call), call.buffer(grad_projected_), grad_in, call.grad_write);
  }

  float table_scale_;
  float projection_scale_;
  LinearId projection_;
  NormId norm_;
  SideId looked_up_;
  SideId embeddings_;
  BufferId projected_;
  BufferId work_;
  BufferId grad_projected_;
};

}  // namespace

Side add_layer_embeddings(const LayerEmbeddingSettings& settings, const Name& name, Config& config) {
  constexpr int64_t kMostElements = 1 << 25;
  const int64_t width = settings.table.shape.back();
  const Side looked_up = SideValue::make(SideValue::Kind::kDifferentiable, width);
  Side embeddings = SideValue::make(SideValue::Kind::kDifferentiable, width);
  // So many rows end on a block boundary of the tensor.
  const int64_t height = std::max<int64_t>(kMostElements / width / ops::kBlockElements, 1) * ops::kBlockElements;
  for (Module rows = settings.table; rows.first_slice < rows.shape.front(); rows.first_slice += height) {
    rows.slices = std::min(height, rows.shape.front() - rows.first_slice);
    rows.has_padding_row = true;
    config.layers.push_back({name, {std::make_shared<TableRows>(rows, looked_up, config.padding_id)}});
  }
  config.layers.push_back({name, {std::make_shared<LayerEmbeddingSum>(settings, looked_up, embeddings)}});
  config.can_add_tokens = false;
  return embeddings;
}

LayerEmbeddingInput::LayerEmbeddingInput(const Residual& residual, const Module& gate, const Module& out,
                                         ops::Gate kind, Side embeddings, int64_t layer)
    : Mixer(out.outputs(), residual),
      layer_(layer),
      width_(gate.outputs()),
      kind_(kind),
      gate_(declare_linear({gate})),
      embeddings_(declare_side(std::move(embeddings))),
      gates_(reserve(Buffer::Use::kSaved, width_)),
      gated_(reserve(Buffer::Use::kScratch, width_)) {
  declare_output(out);
}

void LayerEmbeddingInput::mix(const BlockCall& call) const { project_input(call, gate_, call.buffer(gates_)); }

Matrix LayerEmbeddingInput::mixed(const BlockCall& call) const {
  call.kernels().gate({call.buffer(gates_), own_part(call.side(embeddings_))}, call.buffer(gated_), kind_);
  return call.buffer(gated_);
}

void LayerEmbeddingInput::mix_backward(const BlockCall& call, const Matrix& grad_mixed, const Matrix& grad_in) const {
  const Matrix grad_gates = call.buffer(gated_);
  call.kernels().gate_backward({call.buffer(gates_), own_part(call.side(embeddings_))}, grad_mixed,
                               {grad_gates, grad_mixed}, kind_);
  call.kernels().copy(grad_mixed, own_part(call.side_gradient(embeddings_)), Write::kAdd);
  input_backward(call, gate_, grad_gates, grad_in);
}

}  // namespace shardtune::model
