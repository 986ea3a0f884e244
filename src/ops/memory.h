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

  // A matrix on the device that only a training pass uses, until its backward pass releases `unit`. It lies in shared
  // memory if that has room, and then is not zeroed and counts for nothing.
  Matrix saved_matrix(int unit, int64_t rows, int64_t cols, DType type);

  // Lets saved matrices lie in one of the arena's own, whose first idle_bytes[unit] a training pass has no other use
  // for until it releases that unit.
  void share(const Matrix& memory, std::vector<int64_t> idle_bytes);

  int64_t bytes(Purpose purpose, Place place) const {
    return bytes_[static_cast<size_t>(purpose)][static_cast<size_t>(place)];
  }

 private:
  struct Gap {
    int64_t begin;
    int64_t end;
  };

  Arena() = default;

  Kernels* kernels_ = nullptr;
  Purpose purpose_ = Purpose::kWorkspace;
  std::vector<Allocation> allocations_;
  std::array<std::span<std::byte>, 2> unused_;  // What is left of the newest allocation in each place.
  std::array<std::array<int64_t, 2>, kPurposes.size()> bytes_{};

  std::byte* shared_ = nullptr;
  std::vector<int64_t> idle_bytes_;
  std::vector<Gap> gaps_;  // The bytes of the shared memory in which no saved matrix lies, in order.
};

}  // namespace shardtune::ops
