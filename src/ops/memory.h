#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ops/matrix.h"

namespace shardtune::ops {

class Kernels;

// Of every matrix in an arena: two cache lines, which is what the hardware prefetches together.
inline constexpr int64_t kAlignment = 128;

using Allocation = std::shared_ptr<std::byte[]>;

// Zeroed, page-aligned host memory, which becomes resident only as it is touched.
Allocation allocate_host(int64_t bytes);

enum class Purpose : uint8_t {
  kWeights,
  kGradients,
  kOptimizer,
  kTransfers,
  kActivations,
  kWorkspace,
  kCache,        // Of the texts that are sampled at once,
  kHeldWeights,  // and the copies of weights that a round of sampling reads.
};
inline constexpr std::array kPurposes = {Purpose::kWeights,   Purpose::kGradients,   Purpose::kOptimizer,
                                         Purpose::kTransfers, Purpose::kActivations, Purpose::kWorkspace,
                                         Purpose::kCache,     Purpose::kHeldWeights};

// Hands out zeroed matrices that live as long as it does, and counts them by purpose. Everything that a step touches
// comes from one of these before the first step. Those on the host are pinned.
class Arena {
 public:
  explicit Arena(Kernels& kernels) : kernels_(&kernels) {}

  // An arena that only counts, and whose matrices must not be touched. A plan is a run set up in one of these, and so
  // cannot drift from what the run allocates.
  static Arena imaginary() { return {}; }
  bool is_real() const { return kernels_ != nullptr; }

  // What the matrices from now on are for.
  Arena& use_for(Purpose purpose) {
    purpose_ = purpose;
    return *this;
  }

  Matrix matrix(int64_t rows, int64_t cols, DType type, Place place = Place::kDevice);

  int64_t bytes(Purpose purpose, Place place) const {
    return bytes_[static_cast<size_t>(purpose)][static_cast<size_t>(place)];
  }

 private:
  Arena() = default;

  Kernels* kernels_ = nullptr;
  Purpose purpose_ = Purpose::kWorkspace;
  std::vector<Allocation> allocations_;
  std::array<std::span<std::byte>, 2> unused_;  // What is left of the newest allocation in each place.
  std::array<std::array<int64_t, 2>, kPurposes.size()> bytes_{};
};

}  // namespace shardtune::ops
