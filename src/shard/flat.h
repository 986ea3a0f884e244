#pragma once

#include <functional>
#include <vector>

#include "shard/layout.h"
#include "shard/storage.h"

namespace shardtune::shard {

// Takes or fills a host vector: the elements of the parameter's tensor from `first_element` on. If the
// vector is int32, it is the words of those in the parameter's code.
using TileCallback = std::function<void(const unit::Parameter&, int64_t first_element, const ops::Matrix& values)>;

// A vector of whole blocks with a row for each, in a code or not.
inline ops::Matrix by_block(const ops::Matrix& vector, const std::optional<ops::Code>& code = {}) {
  const int64_t width = code ? block_words(*code) : ops::kBlockElements;
  return vector.shaped(vector.size() / width, width);
}

// One flat buffer as one rank holds it.
struct Flat {
  // `rank` counts among those that share a copy.
  Flat(const unit::Unit& of_unit, FlatLayout flat_layout, int rank, const StoreOptions& options,
       StorageAllocator& allocator);

  Range kept_weights() const { return layout.weights_sharded ? owned : layout.all(); }
  Range kept_grads() const { return layout.grads_sharded ? owned : layout.all(); }
  Storage owned_weights() const { return weights.part({owned.first - kept_weights().first, owned.count}); }
  Range owned_in_grads() const { return {owned.first - kept_grads().first, owned.count}; }
  Storage owned_grads() const { return grads.part(owned_in_grads()); }
  Storage owned_sums() const { return sums.size() > 0 ? sums.part(in_fixed_point(owned_in_grads())) : Storage(); }

  // Whether the weights come as the words in which they are kept.
  bool comes_in_code() const { return layout.code && is_published(*layout.code); }

  // Whether `weights` are a rounded copy of the master's.
  bool is_rounded() const { return layout.trained && layout.type != ops::DType::kF32 && !rounds_on_use; }

  // Fills `values` with `range`, converting from what `read` gives: each parameter's stored type, or else `type`.
  // `tile` is host memory for kTileElements floats.
  void read_parameters(const TileCallback& read, std::optional<ops::DType> type, Range range, const ops::Matrix& values,
                       const ops::Matrix& tile, ops::Kernels& kernels) const;

  // Likewise, for weights that come in a code. `range` counts elements, and is whole blocks.
  void read_words(const TileCallback& read, Range range, const ops::Matrix& words, const ops::Matrix& tile,
                  ops::Kernels& kernels) const;

  // Points one member of each of its parameters' views into `whole`.
  void lend(const ops::Matrix& whole, ops::Matrix unit::ParameterView::* member, unit::UnitView& view) const;

  const unit::Unit* unit;
  FlatLayout layout;
  Range owned;
  bool streamed;       // Frozen and offloaded to disk: it has no storage but the model's own files.
  bool rounds_on_use;  // `weights` are the master's, and the model sees them in a narrower type.
  Storage weights;     // In words, if they are in a code.
  Storage grads;       // Made by `place_gradients`, like the next.
  Storage sums;        // If they are exact, the same in fixed point. The owned part of both starts in one place.
  std::vector<Storage> state;  // The fp32 master weights and then the optimizer's vectors, for `owned`,
  std::vector<std::optional<ops::Code>> state_codes;  // the code that each is in, if any,
  std::vector<std::string_view> state_names;          // and its name.
  size_t trained_index = 0;                           // Counts the store's trained buffers.

  bool has_gradient = false;
  bool stale = false;  // The kept weights that other ranks own are out of date.
};

// By unit.
using Flats = std::vector<std::vector<Flat>>;

// Gives every trained buffer the storage for its gradient.
void place_gradients(Flats& flats, const StoreOptions& options, StorageAllocator& allocator, ops::Arena& arena);

// The elements of the longest buffer whose layout `counts`, or of any. 0 if there is none.
int64_t longest_flat(const Flats& flats, const std::function<bool(const FlatLayout&)>& counts = {});

}  // namespace shardtune::shard
