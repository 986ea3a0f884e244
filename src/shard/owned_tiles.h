#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <vector>

#include "shard/transport.h"

namespace shardtune::shard {

// A stretch of trained weights that this rank owns, as vectors of whole blocks, where they are kept or read from disk.
struct OwnedTile {
  const FlatLayout& layout;
  ops::Matrix grad;
  std::span<const ops::Matrix> state;  // The fp32 master weights, and then the optimizer's vectors.
  ops::Matrix rounded;                 // Absent, or where the new weights must also be written.
};

// Walks over all that a rank owns. From disk, it reads one tile ahead and writes one behind.
class OwnedTiles {
 public:
  using Visitor = std::function<void(const OwnedTile&)>;

  OwnedTiles(const StoreOptions& options, const Flats& flats, Transport& transport, ops::Arena& arena);

  // Offers only `grad`.
  void read_gradients(const Visitor& visit) { walk(0, visit); }

  // Keeps what `visit` leaves in `state` and `rounded`. State that is kept in a code is offered in fp32.
  void update(const Visitor& visit) { walk(std::ssize(state_), visit); }

  // The same, with only the master weights in `state`.
  void update_weights(const Visitor& visit) { walk(1, visit); }

  void add_estimate(TrafficEstimate& estimate) const;

 private:
  struct Stretch {
    int64_t vectors(int64_t most) const { return std::min(most, std::ssize(flat->state)); }

    const Flat* flat;
    Range range;  // In what is owned.
  };

  // The vectors of one tile from disk.
  struct Staging {
    ops::Matrix grad;
    ops::Matrix state;  // A row for each.
    ops::Matrix rounded;
  };

  // These take how many of the state's vectors to offer.
  void walk(int64_t most_vectors, const Visitor& visit);
  void walk_on_disk(int64_t most_vectors, const Visitor& visit);
  void offer(const Stretch& stretch, const ops::Matrix& grad, int64_t vectors, const ops::Matrix& rounded,
             const Visitor& visit);

  Transport& transport_;
  bool on_disk_;
  std::vector<Stretch> stretches_;
  std::array<Staging, 2> staging_;
  ops::Matrix decoded_;               // A row for each vector that has a code.
  std::vector<ops::Matrix> state_;    // Of the current tile, as it is kept,
  std::vector<ops::Matrix> offered_;  // and in fp32.
};

}  // namespace shardtune::shard
