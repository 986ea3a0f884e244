#include "ops/memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/quantity.h"
#include "ops/kernels.h"

namespace shardtune::ops {
namespace {

// Small matrices share an allocation, so that they can share its huge pages.
constexpr int64_t kSlabBytes = int64_t{64} << 20;
// Two cache lines, which is what the hardware prefetches together.
constexpr int64_t kAlignment = 128;

}  // namespace

Allocation allocate_host(int64_t bytes) {
  const size_t length = std::max<int64_t>(bytes, 1);
  void* memory = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    throw RunError("out of memory: cannot allocate {}; lower train.micro_batch_tokens or data.max_length, or use LoRA",
                   format_bytes(bytes));
  }
  // A product walks its operands with strides of several small pages, which would miss the TLB at every row.
  madvise(memory, length, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [length](std::byte* start) { munmap(start, length); }};
}

Matrix Arena::matrix(int64_t rows, int64_t cols, DType type, Place place) {
  const int64_t bytes = round_up(std::max<int64_t>(rows * cols * bytes_of(type), 1), kAlignment);
  std::span<std::byte>& unused = unused_[static_cast<size_t>(place)];
  if (bytes > std::ssize(unused)) {
    const int64_t slab = std::max(bytes, kSlabBytes);
    allocations_.push_back(place == Place::kHost ? allocate_host(slab) : kernels_.allocate(slab));
    unused = {allocations_.back().get(), static_cast<size_t>(slab)};
  }
  const Matrix matrix{unused.data(), type, place, rows, cols, cols};
  unused = unused.subspan(bytes);
  bytes_ += bytes;
  return matrix;
}

}  // namespace shardtune::ops
