#pragma once

#include <span>
#include <vector>

#include "model/architecture.h"
#include "model/blocks/linear.h"
#include "model/blocks/norm.h"
#include "unit/packed_batch.h"

namespace shardtune::model {

class DecodingState;
class ExpertLoad;
class SideValues;

// The rows of a micro-batch whose output is wanted: after the last mixing of tokens, nothing reads the others.
struct WantedRows {
  ops::Matrix rows;   // [count, 1] in int32, rising,
  int64_t first = 0;  // and counted so that this is the micro-batch's first.
  ops::Matrix noise_keys;
  int64_t first_wanted = 0;  // How many the pass's earlier micro-batches want.
};

// Where one block's buffers are.
struct BlockMemory {
  ops::Matrix in;                     // [tokens, hidden], saved, unless the block reads its layer's own input or none.
  std::vector<ops::Matrix> buffers;   // By BufferId. Decoding state is elsewhere.
  std::vector<ops::Matrix> low_rank;  // By LinearId, as Linear takes them.
  std::vector<ops::Matrix> unscaled;
};

// One micro-batch in one block, with all that is lent to the block for it.
class BlockCall {
 public:
  // What all the calls of a model share.
  struct Shared {
    ops::Kernels& kernels;
    LinearMemory linear_memory;
    NormMemory norm_memory;
    const SideValues& sides;
    bool int8;
    float attention_dropout;
    int64_t tile_tokens;
  };

  ops::Kernels& kernels() const { return shared->kernels; }
  Linear linear(LinearId id) const;
  Norm norm(const NormId& id) const;
  const unit::ParameterView& weight(WeightId id) const;  // With nothing in it if the id stands for none.
  const unit::ParameterView& bias(WeightId id) const;    // Likewise.

  // For a kernel that adds to it: zeroed first if `grad_write` says so. Absent if the parameter is not trained.
  ops::Matrix gradient_to_add_to(const unit::ParameterView& parameter) const;

  // [tokens, width]. Decoding state has all its rows, and is absent unless the model is generating.
  ops::Matrix buffer(BufferId id) const;

  // Scratch memory with a row for each token of the largest call.
  ops::Matrix whole_buffer(BufferId id) const { return memory->buffers[id.index]; }

  // [tokens, width], or absent if the id stands for none. The last is decoding state.
  ops::Matrix side(SideId id) const;
  ops::Matrix side_gradient(SideId id) const;
  ops::Matrix side_cache(SideId id) const;

  // Calls body(the call for some rows alone, the first of them) along the sequence, for work that mixes no tokens.
  // Later tiles add to the parameters' gradients. A call that fits one tile is passed on as it is.
  template <typename Body>
  void for_each_tile(const Body& body) const {
    if (!has_tiles()) return body(*this, 0);
    for (int64_t first = 0; first < tokens; first += shared->tile_tokens) body(tile_at(first), first);
  }
  bool has_tiles() const { return tokens > shared->tile_tokens; }
  BlockCall tile_at(int64_t first) const;

  // Whether each tile has saved buffers of its own. Otherwise the next tile overwrites them.
  bool saves_every_tile() const { return is_kept || plan->block->mixes_tokens(); }

  // The same call with only the rows that are wanted, for the work that follows the mixing of tokens.
  BlockCall narrowed() const;
  // From [tokens, n] to [wanted rows, n], and the reverse with zeros between.
  void gather_wanted(const ops::Matrix& all, const ops::Matrix& some) const;
  void spread_wanted(const ops::Matrix& some, const ops::Matrix& all) const;

  int64_t tokens = 0;
  ops::Matrix in;                          // [tokens, hidden]: the residual stream, in fp32.
  std::span<const ops::Segment> segments;  // The samples, which lie end to end and may be branches.
  ops::Matrix ids;                         // [tokens, 1] in int32.
  ops::Matrix positions;                   // Likewise: each token's place in its text.
  ops::Matrix angles;                      // [tokens, rotated width], if the block has a `rope`,
  ops::Matrix query_scales;                // and [tokens, 1], if that scales the queries.
  WantedRows wanted;                       // If it has rows, the block's output has only these.
  ops::Write grad_write = ops::Write::kOverwrite;
  bool is_recomputation = false;  // The side values are there already, and must not be added to again.
  ops::Matrix noise_keys;         // Only when training.
  ExpertLoad* load = nullptr;     // Likewise.
  int64_t layer = 0;

  // Blocks reach the rest through the functions above.
  const Shared* shared = nullptr;
  const BlockPlan* plan = nullptr;
  const unit::UnitView* view = nullptr;
  const BlockMemory* memory = nullptr;
  size_t block = 0;
  bool is_kept = false;  // What it saves lasts until the backward pass.
  int64_t first_saved_row = 0;
  int64_t first_side_row = 0;
  const DecodingState* state = nullptr;
  bool adapters = true;
  DoraScales dora;  // Of the whole layer.
};

}  // namespace shardtune::model
