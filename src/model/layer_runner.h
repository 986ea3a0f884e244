#pragma once

#include <list>
#include <span>
#include <vector>

#include "model/block_call.h"
#include "model/blocks/rope_table.h"
#include "model/side_values.h"

namespace shardtune::model {

struct LayerRunnerOptions {
  ops::DType compute = ops::DType::kF32;
  int64_t micro_batch_tokens = 0;
  int64_t tile_tokens = 0;
  int64_t pass_tokens = 0;
  bool training = false;
  int64_t lowest_kept = 0;  // The layers below it are recomputed, if they go backward.
  bool int8 = false;
  bool routes_every_token = false;
  int64_t dora_tile = 0;
};

// One micro-batch in one layer.
struct LayerCall {
  int64_t layer = 0;
  const unit::UnitView& view;
  std::span<const ops::Segment> segments;
  int64_t first_token = 0;  // In the pass. After the narrowing layer, the tokens are the wanted ones alone.
  ops::Matrix in;           // [tokens, hidden] in fp32.
  ops::Matrix ids;
  WantedRows wanted;           // In the narrowing layer.
  bool goes_backward = false;  // Whether this pass will come back to this layer.
  bool adapters = true;
  ops::Matrix noise_keys;
  const DecodingState* state = nullptr;
  ExpertLoad* load = nullptr;
};

// Runs the blocks of any of a model's layers, and owns the memory that they reserved.
class LayerRunner {
 public:
  LayerRunner(const Architecture& model, const LayerRunnerOptions& options, ops::Kernels& kernels, ops::Arena& arena);

  // The last layer that mixes tokens, whose output has only the wanted rows. Past the last layer, if there is none.
  int64_t narrowing_layer() const { return narrowing_layer_; }

  // Before each pass.
  void load_positions(std::span<const unit::PackedBatch> batches);

  // Before a layer's first call with these weights.
  void refresh_dora(int64_t layer, const unit::UnitView& view) const { dora_.refresh(layer, view); }

  // `out` may be `call.in`, unless the layer narrows.
  void forward(const LayerCall& call, const ops::Matrix& out) const { run(call, out, /*is_recomputation=*/false); }

  // Runs the forward pass again first, unless the layer is kept.
  void backward(const LayerCall& call, const StreamGradients& grads, ops::Write grad_write) const;

  const NormMemory& norm_memory() const { return shared_.norm_memory; }

 private:
  using LayerMemory = std::vector<BlockMemory>;
  class Pool;

  LayerMemory lay_out(int64_t layer, bool is_kept, Pool& saved, Pool& scratch) const;
  void find_narrowing();
  void run(const LayerCall& call, const ops::Matrix& out, bool is_recomputation) const;
  void allocate(ops::Arena& arena);
  BlockCall call_for(const LayerCall& call, size_t block) const;

  const Architecture& model_;
  LayerRunnerOptions options_;
  SideValues sides_;
  BlockCall::Shared shared_;
  DoraTable dora_;
  std::list<RopeTable> ropes_;
  ops::Matrix positions_;  // [pass tokens, 1]
  std::vector<int32_t> host_positions_;
  int64_t narrowing_layer_ = 0;
  int64_t narrowing_block_ = 0;

  // By layer. All the transient ones are the same memory, for a micro-batch, or for a tile in a block that mixes no
  // tokens. A kept one is for a whole pass, and only a layer that goes backward without recomputation has it.
  std::vector<LayerMemory> transient_;
  std::vector<LayerMemory> kept_;
};

}  // namespace shardtune::model
