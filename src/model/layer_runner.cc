#include "model/layer_runner.h"

#include <algorithm>

#include "base/quantity.h"

namespace shardtune::model {

using ops::DType;
using ops::Matrix;

namespace {

// Whether a tile's saved buffers are gone by the block's backward pass, which must then fill them again tile by tile.
bool loses_tiles(const BlockCall& call) { return call.has_tiles() && !call.saves_every_tile(); }

void block_forward(const BlockCall& call, const Matrix& out) {
  const Block& block = *call.plan->block;
  if (block.mixes_tokens()) return block.forward(call, out);
  if (!out && call.is_recomputation && loses_tiles(call)) return;
  call.for_each_tile(
      [&](const BlockCall& tile, int64_t first) { block.forward(tile, out.row_range(first, tile.tokens)); });
}

void block_backward(const BlockCall& call, const StreamGradients& grads) {
  const Block& block = *call.plan->block;
  if (block.mixes_tokens()) return block.backward(call, grads);
  call.for_each_tile([&](const BlockCall& tile, int64_t first) {
    if (loses_tiles(call)) {
      BlockCall again = tile;
      again.is_recomputation = true;
      block.forward(again, {});
    }
    block.backward(tile,
                   {grads.out.row_range(first, tile.tokens), grads.in.row_range(first, tile.tokens), grads.is_wanted});
  });
}

}  // namespace

// Cuts matrices from one piece of memory, from its start. Without memory it only counts.
class LayerRunner::Pool {
 public:
  Pool() = default;
  Pool(ops::Arena& arena, int64_t bytes) : memory_(arena.matrix(1, bytes / bytes_of(DType::kI32), DType::kI32)) {}

  // For what the backward pass of `unit` is the last to read.
  Pool(ops::Arena& arena, int unit, int64_t bytes)
      : memory_(arena.saved_matrix(unit, 1, bytes / bytes_of(DType::kI32), DType::kI32)) {}

  Matrix take(int64_t rows, int64_t cols, DType type) {
    std::byte* const start = memory_ ? memory_.data + used_ : nullptr;
    used_ += round_up(rows * cols * bytes_of(type), ops::kAlignment);
    most_used_ = std::max(most_used_, used_);
    return {start, type, ops::Place::kDevice, rows, cols, cols};
  }

  // What is taken from now on shares its memory with what was taken before.
  void start_again() { used_ = 0; }

  int64_t most_used() const { return most_used_; }

 private:
  Matrix memory_;
  int64_t used_ = 0;
  int64_t most_used_ = 0;
};

LayerRunner::LayerRunner(const Architecture& model, const LayerRunnerOptions& options, ops::Kernels& kernels,
                         ops::Arena& arena)
    : model_(model),
      options_(options),
      sides_(model, arena, options.pass_tokens, options.compute,
             options.training ? model.lowest_trained_layer : std::ssize(model.layers), options.lowest_kept),
      shared_{kernels,
              {model, kernels, arena.use_for(ops::Purpose::kWorkspace), options.micro_batch_tokens, options.compute,
               options.training},
              {model.config, kernels, arena},
              sides_,
              options.int8,
              static_cast<float>(model.config.attention_dropout),
              options.tile_tokens},
      dora_(model, kernels, arena, options.dora_tile),
      positions_(arena.matrix(options.pass_tokens, 1, DType::kI32)) {
  for (const Rope* rope : model.config.ropes())
    ropes_.emplace_back(*rope, kernels, arena, options.micro_batch_tokens, options.pass_tokens);
  find_narrowing();
  allocate(arena);
}

void LayerRunner::find_narrowing() {
  narrowing_layer_ = std::ssize(model_.layers);
  for (int64_t layer = 0; layer < std::ssize(model_.layers); ++layer) {
    for (int64_t block = 0; const BlockPlan& plan : model_.layers[layer].blocks) {
      if (plan.block->mixes_tokens()) std::tie(narrowing_layer_, narrowing_block_) = std::pair(layer, block);
      if (plan.block->routed_experts() > 0 && options_.routes_every_token) narrowing_layer_ = std::ssize(model_.layers);
      ++block;
    }
  }
}

void LayerRunner::allocate(ops::Arena& arena) {
  const int64_t layers = std::ssize(model_.layers);
  const int64_t first_kept = options_.lowest_kept;
  const auto kept_bytes = [&](int64_t layer) {
    Pool saved;
    Pool scratch;
    if (layer < layers) lay_out(layer, /*is_kept=*/true, saved, scratch);
    return saved.most_used();
  };
  Pool transient;
  Pool scratch;
  for (int64_t layer = 0; layer < layers; ++layer) lay_out(layer, /*is_kept=*/false, transient, scratch);

  scratch = Pool(arena, scratch.most_used());
  arena.use_for(ops::Purpose::kActivations);
  // No layer needs the transient memory between the lowest kept one's two passes, so the two share it.
  transient = Pool(arena, std::max(transient.most_used(), kept_bytes(first_kept)));
  kept_.resize(layers);
  for (int64_t layer = 0; layer < layers; ++layer) {
    transient_.push_back(lay_out(layer, /*is_kept=*/false, transient, scratch));
    if (layer < first_kept) continue;
    Pool own = layer == first_kept ? transient : Pool(arena, model_.layers[layer].unit, kept_bytes(layer));
    kept_[layer] = lay_out(layer, /*is_kept=*/true, own, scratch);
  }
  arena.use_for(ops::Purpose::kWorkspace);
}

LayerRunner::LayerMemory LayerRunner::lay_out(int64_t layer, bool is_kept, Pool& saved, Pool& scratch) const {
  const DType compute = options_.compute;
  const int64_t tile_rows = std::min(options_.tile_tokens, options_.micro_batch_tokens);
  LayerMemory memory;
  saved.start_again();
  for (const BlockPlan& plan : model_.layers[layer].blocks) {
    const int64_t call_rows = plan.block->mixes_tokens() ? options_.micro_batch_tokens : tile_rows;
    const int64_t saved_rows = is_kept ? options_.pass_tokens : call_rows;
    const auto place = [&](const Buffer& buffer) {
      const DType type = type_of(buffer.type, compute);
      const bool is_absent = buffer.is_state() || (buffer.is_for_backward() && !options_.training) ||
                             (buffer.type == Buffer::Type::kRounded && compute == DType::kF32);
      if (is_absent) return Matrix();
      if (buffer.use == Buffer::Use::kSaved) return saved.take(saved_rows, buffer.width, type);
      return scratch.take(buffer.is_for_tile() ? tile_rows : call_rows, buffer.width, type);
    };
    const bool has_own_input = !memory.empty() && plan.block->reads_stream();
    BlockMemory& own = memory.emplace_back();
    if (has_own_input)
      own.in = saved.take(is_kept ? saved_rows : options_.micro_batch_tokens, model_.config.hidden, DType::kF32);
    scratch.start_again();
    for (const Buffer& buffer : plan.block->buffers()) own.buffers.push_back(place(buffer));
    for (const LinearPlan& linear : plan.linears) {
      // A token has several experts, whose low-rank values would take much room to save.
      own.low_rank.push_back(linear.experts > 0 ? scratch.take(call_rows, linear.ranks, compute)
                                                : saved.take(saved_rows, linear.ranks, compute));
      own.unscaled.push_back(linear.dora ? saved.take(saved_rows, linear.outputs, compute) : Matrix());
    }
  }
  return memory;
}

void LayerRunner::load_positions(std::span<const unit::PackedBatch> batches) {
  host_positions_.clear();
  for (const unit::PackedBatch& batch : batches)
    host_positions_.insert(host_positions_.end(), batch.positions.begin(), batch.positions.end());
  shared_.kernels.copy(ops::host_matrix(std::span(host_positions_)),
                       positions_.top(std::ssize(host_positions_)).flat());
  for (RopeTable& table : ropes_) table.load(batches);
}

BlockCall LayerRunner::call_for(const LayerCall& call, size_t block) const {
  const BlockPlan& plan = model_.layers[call.layer].blocks[block];
  const bool is_kept = call.goes_backward && call.layer >= options_.lowest_kept;
  const int64_t tokens = call.in.rows;
  BlockCall own{.tokens = tokens,
                .in = call.in,
                .segments = call.segments,
                .ids = call.ids,
                .positions = positions_.row_range(call.first_token, tokens),
                .wanted = call.wanted,
                .noise_keys = call.noise_keys,
                .load = call.load,
                .layer = call.layer,
                .shared = &shared_,
                .plan = &plan,
                .view = &call.view,
                .memory = &(is_kept ? kept_ : transient_)[call.layer][block],
                .block = block,
                .is_kept = is_kept,
                .first_saved_row = is_kept ? call.first_token : 0,
                .first_side_row = call.first_token,
                .state = call.state,
                .adapters = call.adapters,
                .dora = dora_.of(call.layer)};
  for (const RopeTable& table : ropes_) {
    if (&table.rope() != plan.block->rope()) continue;
    own.angles = table.angles().row_range(call.first_token, tokens);
    own.query_scales = table.query_scales().row_range(call.first_token, tokens);
  }
  if (std::cmp_less(block, narrowing_block_)) own.wanted = {};
  if (std::cmp_greater(block, narrowing_block_)) own = own.narrowed();
  if (own.memory->in) own.in = own.memory->in.row_range(own.first_saved_row, own.tokens);
  if (!plan.block->reads_stream()) own.in = {};
  return own;
}

void LayerRunner::run(const LayerCall& call, const Matrix& out, bool is_recomputation) const {
  const std::vector<BlockPlan>& blocks = model_.layers[call.layer].blocks;
  for (size_t block = 0; block < blocks.size(); ++block) {
    // The stream goes to where the next block that reads it will find it.
    size_t reader = block + 1;
    while (reader < blocks.size() && !blocks[reader].block->reads_stream()) ++reader;
    const Matrix next = reader < blocks.size() ? call_for(call, reader).in : out;
    BlockCall own = call_for(call, block);
    own.is_recomputation = is_recomputation;
    if (block == 0 && !own.in && next && next.data != call.in.data) shared_.kernels.copy(call.in, next);
    block_forward(own, next);
  }
}

void LayerRunner::backward(const LayerCall& call, const StreamGradients& grads, ops::Write grad_write) const {
  if (call.layer < options_.lowest_kept) run(call, {}, /*is_recomputation=*/true);
  const std::vector<BlockPlan>& blocks = model_.layers[call.layer].blocks;
  // Nothing below this one needs a gradient.
  const int64_t lowest = grads.is_wanted ? 0 : std::ranges::find_if(blocks, &BlockPlan::trained) - blocks.begin();
  for (int64_t block = std::ssize(blocks) - 1; block >= lowest; --block) {
    BlockCall own = call_for(call, block);
    own.grad_write = grad_write;
    for (SideId id{0}; const Side& side : own.plan->block->sides()) {
      if (const Matrix grad = own.side_gradient(id); grad && sides_.ends_at(*side, *own.plan))
        shared_.kernels.zero(grad);
      ++id.index;
    }
    // Outside the narrowing layer, the two gradients are one.
    block_backward(own, {.out = block >= narrowing_block_ ? grads.out : grads.in,
                         .in = block > narrowing_block_ ? grads.out : grads.in,
                         .is_wanted = grads.is_wanted || block > lowest});
  }
}

}  // namespace shardtune::model
