#include "model/blocks/embedding.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "model/blocks/norm.h"

namespace shardtune::model {
namespace {

using ops::DType;
using ops::Matrix;

constexpr uint32_t kNoiseSite = 0;

float scale_of(const Config& config, DType compute) {
  if (!config.scales_inside_embedding || compute == DType::kF32) return config.embedding_scale;
  // To the nearest bf16.
  const auto bits = std::bit_cast<uint32_t>(config.embedding_scale);
  return std::bit_cast<float>((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
}

}  // namespace

Embedding::Embedding(const Architecture& model, ops::Kernels& kernels, ops::Arena& arena, int64_t tokens, DType compute)
    : model_(model),
      kernels_(kernels),
      scale_(scale_of(model.config, compute)),
      ids_(arena.matrix(tokens, 1, DType::kI32)) {
  if (model.neftune > 0) noise_bounds_ = arena.matrix(tokens, 1, DType::kF32);
  if (model.config.embedding_norm_eps == 0) return;
  ones_ = constant_vector(kernels, arena, model.config.hidden, DType::kF32, 1);
  looked_up_ = arena.matrix(tokens, model.config.hidden, DType::kF32);
  if (model.trains_embedding) grad_normed_ = arena.matrix(tokens, model.config.hidden, DType::kF32);
}

void Embedding::load(std::span<const unit::PackedBatch> batches) {
  host_ids_.clear();
  for (const unit::PackedBatch& batch : batches) host_ids_.insert(host_ids_.end(), batch.ids.begin(), batch.ids.end());
  // A student can sample a row of padding that its teacher lacks.
  for (int32_t& id : host_ids_) id = std::min(id, static_cast<int32_t>(model_.config.vocabulary - 1));
  upload_ids();
}

void Embedding::look_up(const VocabularyBlock& block, const Matrix& table, const Matrix& stream) const {
  if (stream.rows > 0) kernels_.gather_rows(table, block.first_id, ids_.top(stream.rows), stream);
}

void Embedding::finish(const Matrix& stream) const {
  if (looked_up_ && stream.rows > 0) {
    kernels_.copy(stream, looked_up_.top(stream.rows));
    kernels_.rms_norm(looked_up_.top(stream.rows), ones_, model_.config.embedding_norm_eps, stream);
  }
  scale_values(kernels_, stream, scale_, stream);
}

void Embedding::add_noise(std::span<const unit::PackedBatch> batches, const Matrix& keys, const Matrix& stream) {
  if (model_.neftune == 0 || stream.rows == 0) return;
  const float alpha = model_.config.scales_inside_embedding ? model_.neftune : model_.neftune * scale_;
  host_noise_bounds_.clear();
  for (const unit::PackedBatch& batch : batches) {
    for (size_t i = 0; i < batch.segments.size(); ++i) {
      const float bound = alpha / std::sqrt(static_cast<float>(batch.whole_lengths[i] * stream.cols));
      host_noise_bounds_.insert(host_noise_bounds_.end(), batch.segments[i].queries, bound);
    }
  }
  kernels_.copy(ops::host_matrix(std::span(host_noise_bounds_)), noise_bounds_.top(stream.rows).flat());
  kernels_.add_noise({keys, kNoiseSite}, noise_bounds_.top(stream.rows), stream);
}

void Embedding::begin_backward(const Matrix& grad) {
  scale_values(kernels_, grad, scale_, grad);
  if (looked_up_ && grad.rows > 0) {
    kernels_.copy(grad, grad_normed_.top(grad.rows));
    kernels_.zero(grad);
    kernels_.rms_norm_backward(looked_up_.top(grad.rows), ones_, model_.config.embedding_norm_eps,
                               grad_normed_.top(grad.rows), grad, {});
  }
  // No block has the id -1.
  const auto padding = static_cast<int32_t>(model_.config.padding_id);
  if (std::ranges::find(host_ids_, padding) == host_ids_.end()) return;
  std::ranges::replace(host_ids_, padding, -1);
  upload_ids();
}

void Embedding::add_gradient(const VocabularyBlock& block, const Matrix& grad, const Matrix& table) const {
  if (grad.rows > 0) kernels_.scatter_add_rows(grad, ids_.top(grad.rows), block.first_id, table);
}

void Embedding::upload_ids() const {
  kernels_.copy(ops::host_matrix(std::span(host_ids_)), ids_.top(std::ssize(host_ids_)).flat());
}

}  // namespace shardtune::model
