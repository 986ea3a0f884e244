#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model/module.h"
#include "ops/kernels.h"

// A model is a list of layers, and a layer a list of blocks, each of which maps the residual stream to its next value.
namespace shardtune::model {

class BlockCall;
struct Rope;

// What a block holds in place of its modules and its memory, and exchanges for them in a BlockCall.
struct LinearId {
  int index = -1;
};
struct WeightId {
  explicit operator bool() const { return module >= 0; }

  int module = -1;
};
struct NormId {
  explicit operator bool() const { return width > 0; }

  WeightId weight;
  int64_t width = 0;
  float eps = 0;
  NormModule::Kind kind = NormModule::Kind::kRms;
};
struct BufferId {
  explicit operator bool() const { return index >= 0; }

  int index = -1;
};
struct SideId {
  explicit operator bool() const { return index >= 0; }

  int index = -1;
};

// A matrix [tokens, width].
struct Buffer {
  enum class Use : uint8_t {
    kSaved,            // From the forward pass for the backward pass.
    kScratch,          // Within one call. All blocks share the memory.
    kBackwardScratch,  // Likewise, and absent from a model that is not trained.
    kTileScratch,      // Those two, but with only the rows of one tile: see BlockCall::for_each_tile.
    kBackwardTileScratch,
    kDecodingState,  // Between the passes that generate a text, with a row for each of its tokens so far,
    kTextState,      // or with one row for the whole text.
  };
  enum class Type : uint8_t {
    kCompute,  // That of the matmuls.
    kFp32,
    kRounded,  // For an fp32 value in the compute type, and so absent if that is fp32.
    kInt32,
  };

  bool is_for_backward() const { return use == Use::kBackwardScratch || use == Use::kBackwardTileScratch; }
  bool is_for_tile() const { return use == Use::kTileScratch || use == Use::kBackwardTileScratch; }
  bool is_state() const { return use == Use::kDecodingState || use == Use::kTextState; }

  Use use;
  int64_t width;
  Type type;
};

constexpr ops::DType type_of(Buffer::Type type, ops::DType compute) {
  return type == Buffer::Type::kFp32 ? ops::DType::kF32 : type == Buffer::Type::kInt32 ? ops::DType::kI32 : compute;
}

// A matrix [tokens, width] that passes between blocks beside the residual stream, within a layer or across layers. The
// blocks that declare the same one share it, and the first of them writes it.
struct SideValue {
  enum class Kind : uint8_t {
    kDifferentiable,  // It has an fp32 gradient, which starts as zeros and which those that read the value add to.
    kCached,          // Likewise, and decoding state as well.
    kOnHost,          // With no gradient.
    kSaved,           // For the backward pass of those that write it, and so absent if that recomputes.
  };

  static std::shared_ptr<const SideValue> make(Kind kind, int64_t width, Buffer::Type type = Buffer::Type::kCompute) {
    return std::make_shared<const SideValue>(kind, width, type);
  }

  Kind kind;
  int64_t width;
  Buffer::Type type;
};
using Side = std::shared_ptr<const SideValue>;

// What a call takes beyond the block's buffers, in bytes.
struct Cost {
  int64_t cpu_scratch = 0;  // Inside the tuned kernels, which keep the most that any call has needed.
  int64_t cpu_scratch_per_thread = 0;
  int64_t cpu_scratch_with_dropout = 0;   // Attention's, which is then the portable kernel's.
  int64_t gpu_scratch = 0;                // ATen's temporaries inside the GPU's kernels,
  int64_t gpu_scratch_without_flash = 0;  // and attention's in fp32, with dropout, or on a GPU before Ampere.
  int64_t gpu_scratch_for_branches = 0;   // Beside either, the copies of shared rows that those kernels need.
  // Those of calls of ATen that a CPU makes too: autograd's, or a kernel's that is only portable.
  int64_t autograd = 0;
};

// The arithmetic with which a block mixes tokens going forward, from which a run's time is estimated.
struct Mixing {
  int64_t query_width = 0;    // Of attention, which takes twice as many multiply-adds for each key that a token sees.
  int64_t window = 0;         // As in ops::Attention.
  int64_t of_recurrence = 0;  // The multiply-adds for each token.
};

// The gradient of the residual stream, in fp32. Both are one matrix unless the call narrows the stream.
struct StreamGradients {
  ops::Matrix out;  // [output rows, hidden]. It may be left as rubbish.
  ops::Matrix in;   // [tokens, hidden], to be written. It may be left as rubbish unless it `is_wanted`.
  bool is_wanted = true;
};

// As with a torch.nn.Module, the constructor declares the modules, and here also the buffers. After that a block never
// changes, so layers and threads may share one. Its weights and memory are lent to it for each call, which is why
// sharding, offload, adapters, recomputation and the planner need to know nothing about it.
class Block {
 public:
  // Linear modules that read one input and lay their outputs side by side, so that one matmul serves them all.
  struct LinearGroup {
    int first_module = 0;
    int modules = 0;
  };

  virtual ~Block() = default;

  // From `call.in` to `out` [output rows, hidden] in fp32, which may be the same matrix. Without `out` the call need
  // only fill the saved buffers.
  virtual void forward(const BlockCall& call, const ops::Matrix& out) const = 0;

  // Also writes the gradient of each trained parameter, as `call.grad_write` says.
  virtual void backward(const BlockCall& call, const StreamGradients& grads) const = 0;

  virtual Cost cost(int64_t /*tokens*/) const { return {}; }
  virtual Mixing mixing() const { return {}; }

  // Whether a token's output depends on other tokens. The last block that does so may be asked for only some rows of
  // its output: see BlockCall::wanted. A block that does not is called for one tile of a long sample at a time.
  virtual bool mixes_tokens() const { return false; }

  // A block that does not has no `call.in`. It finds the stream in `out`, may add to it, and leaves its gradient as it
  // is.
  virtual bool reads_stream() const { return true; }

  // How many experts it chooses among, if it is a router.
  virtual int64_t routed_experts() const { return 0; }

  // For `call.angles`.
  virtual const Rope* rope() const { return nullptr; }

  // The most tokens that a text can have, or 0 if there is no such limit.
  virtual int64_t position_limit() const { return 0; }

  std::span<const Module> modules() const { return modules_; }
  std::span<const LinearGroup> linear_groups() const { return groups_; }
  std::span<const Buffer> buffers() const { return buffers_; }
  std::span<const Side> sides() const { return sides_; }
  int64_t widest_norm() const { return widest_norm_; }

  // The rest are for the constructor, and for those of the parts that blocks have in common.
  WeightId declare_weight(std::optional<Module> module) {
    if (!module) return {};
    modules_.push_back(std::move(*module));
    return {static_cast<int>(modules_.size()) - 1};
  }

  NormId declare_norm(const std::optional<NormModule>& norm) {
    if (!norm) return {};
    widest_norm_ = std::max(widest_norm_, norm->width);
    const bool has_gains = norm->kind != NormModule::Kind::kRmsWithoutGains;
    return {has_gains ? declare_weight(norm->as_module()) : WeightId(), norm->width, norm->eps, norm->kind};
  }

  SideId declare_side(Side side) {
    if (!side) return {};
    sides_.push_back(std::move(side));
    return {static_cast<int>(sides_.size()) - 1};
  }

  virtual LinearId declare_linear(const std::vector<Module>& group) {
    groups_.push_back({static_cast<int>(modules_.size()), static_cast<int>(group.size())});
    modules_.insert(modules_.end(), group.begin(), group.end());
    return {static_cast<int>(groups_.size()) - 1};
  }

  BufferId reserve(Buffer::Use use, int64_t width, Buffer::Type type = Buffer::Type::kCompute) {
    buffers_.push_back({use, width, type});
    return {static_cast<int>(buffers_.size()) - 1};
  }

 private:
  std::vector<Module> modules_;
  std::vector<LinearGroup> groups_;
  std::vector<Buffer> buffers_;
  std::vector<Side> sides_;
  int64_t widest_norm_ = 0;
};

// Blocks whose parameters are gathered, offloaded and reduced together, as one unit. Most often that is one of
// transformers' layers, but each group of its experts is another, with the same name.
struct Layer {
  Name name;  // As in {"model.layers.3", "blk.3"}.
  std::vector<std::shared_ptr<const Block>> blocks;
};

}  // namespace shardtune::model
