#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ops/matrix.h"

namespace shardtune::ops {

class Kernels;

using Allocation = std::shared_ptr<std::byte[]>;

// Zeroed, page-aligned host memory, which becomes resident only as it is touched.
Allocation allocate_host(int64_t bytes);

// Hands out zeroed matrices that live as long as it does. Everything that a step touches comes from one of these
// before the first step.
class Arena {
 public:
  explicit Arena(Kernels& kernels) : kernels_(kernels) {}

  Matrix matrix(int64_t rows, int64_t cols, DType type, Place place = Place::kDevice);

  int64_t bytes() const { return bytes_; }

 private:
  Kernels& kernels_;
  std::vector<Allocation> allocations_;
  std::array<std::span<std::byte>, 2> unused_;  // What is left of the newest allocation in each place.
  int64_t bytes_ = 0;
};

}  // namespace shardtune::ops
