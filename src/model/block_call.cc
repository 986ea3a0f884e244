#include "model/block_call.h"

#include "model/decoding_state.h"
#include "model/side_values.h"

namespace shardtune::model {
namespace {

const unit::ParameterView kNoParameter;

}  // namespace

Linear BlockCall::linear(LinearId id) const {
  const LinearPlan& group = plan->linears[id.index];
  const ops::Matrix& low_rank = memory->low_rank[id.index];
  return {.kernels = kernels(),
          .plan = group,
          .view = *view,
          .memory = shared->linear_memory,
          .int8 = shared->int8 && !group.is_router,
          .adapters = adapters,
          .noise_keys = noise_keys,
          .dora = group.experts > 0 ? DoraScales() : dora.columns(group.first_output, group.outputs),
          .low_rank = group.experts > 0 ? low_rank : low_rank.row_range(first_saved_row, tokens),
          .unscaled = memory->unscaled[id.index].row_range(first_saved_row, tokens),
          .is_decoding = state != nullptr};
}

Norm BlockCall::norm(const NormId& id) const {
  const NormMemory& room = shared->norm_memory;
  return {kernels(), room, id.kind, id.eps, id.weight ? weight(id.weight) : room.no_gains(id.width), bias(id.weight)};
}

const unit::ParameterView& BlockCall::weight(WeightId id) const {
  return id ? view->parameters[plan->modules[id.module].weight] : kNoParameter;
}

const unit::ParameterView& BlockCall::bias(WeightId id) const {
  const Slot slot = id ? plan->modules[id.module].bias : kAbsent;
  return slot == kAbsent ? kNoParameter : view->parameters[slot];
}

ops::Matrix BlockCall::gradient_to_add_to(const unit::ParameterView& parameter) const {
  if (parameter.grad && grad_write == ops::Write::kOverwrite) kernels().zero(parameter.grad);
  return parameter.grad;
}

ops::Matrix BlockCall::buffer(BufferId id) const {
  const Buffer& declared = plan->block->buffers()[id.index];
  if (declared.is_state()) return state == nullptr ? ops::Matrix() : state->of(layer, block)[id.index];
  return memory->buffers[id.index].row_range(declared.use == Buffer::Use::kSaved ? first_saved_row : 0, tokens);
}

ops::Matrix BlockCall::side(SideId id) const {
  if (!id) return {};
  const SideValue& declared = *plan->block->sides()[id.index];
  if (declared.kind == SideValue::Kind::kSaved && !is_kept) return {};
  return shared->sides.value(declared).row_range(first_side_row, tokens);
}

ops::Matrix BlockCall::side_gradient(SideId id) const {
  return id ? shared->sides.gradient(*plan->block->sides()[id.index]).row_range(first_side_row, tokens) : ops::Matrix();
}

ops::Matrix BlockCall::side_cache(SideId id) const {
  return id && state != nullptr ? state->of(*plan->block->sides()[id.index]) : ops::Matrix();
}

BlockCall BlockCall::tile_at(int64_t first) const {
  BlockCall tile = *this;
  tile.tokens = std::min(shared->tile_tokens, tokens - first);
  for (ops::Matrix* rows : {&tile.in, &tile.ids, &tile.positions, &tile.angles, &tile.query_scales, &tile.noise_keys})
    *rows = rows->row_range(first, tile.tokens);
  tile.segments = {};
  tile.wanted = {};
  tile.first_side_row += first;
  if (saves_every_tile()) tile.first_saved_row += first;
  if (first > 0) tile.grad_write = ops::Write::kAdd;
  return tile;
}

BlockCall BlockCall::narrowed() const {
  BlockCall call = *this;
  if (!wanted.rows) return call;
  call.tokens = wanted.rows.rows;
  call.noise_keys = wanted.noise_keys;
  call.first_side_row = wanted.first_wanted;
  call.in = call.ids = call.positions = call.angles = call.query_scales = {};
  call.segments = {};
  call.wanted = {};
  return call;
}

void BlockCall::gather_wanted(const ops::Matrix& all, const ops::Matrix& some) const {
  kernels().gather_rows(all, wanted.first, wanted.rows, some);
}

void BlockCall::spread_wanted(const ops::Matrix& some, const ops::Matrix& all) const {
  kernels().zero(all);
  kernels().scatter_add_rows(some, wanted.rows, wanted.first, all);
}

}  // namespace shardtune::model
