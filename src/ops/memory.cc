#include "ops/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "base/quantity.h"
#include "ops/kernels.h"

namespace shardtune::ops {
namespace {

// Small matrices share an allocation, so that they can share its huge pages.
constexpr int64_t kSlabBytes = int64_t{64} << 20;

int64_t aligned_bytes(int64_t elements, DType type) {
  return round_up(std::max<int64_t>(elements * bytes_of(type), 1), kAlignment);
}

}  // namespace

Allocation allocate_host(int64_t bytes) {
  const size_t length = std::max<int64_t>(bytes, 1);
  void* memory = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    throw RunError(
        "out of memory: cannot allocate {}; free some, or tell `train` what there is with parallel.memory_limit",
        format_bytes(bytes));
  }
  // A matmul walks its operands with strides of several small pages, which would miss the TLB at every row.
  madvise(memory, length, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [length](std::byte* start) { munmap(start, length); }};
}

Matrix Arena::matrix(int64_t rows, int64_t cols, DType type, Place place) {
  const int64_t bytes = aligned_bytes(rows * cols, type);
  bytes_[static_cast<size_t>(purpose_)][static_cast<size_t>(place)] += bytes;
  static std::byte nowhere;
  if (!is_real()) return {&nowhere, type, place, rows, cols, cols};

  std::span<std::byte>& unused = unused_[static_cast<size_t>(place)];
  if (bytes > std::ssize(unused)) {
    // A large matrix has an allocation to itself: the end of a slab that it left unused would cost a huge page.
    const bool alone = bytes > kSlabBytes / 8;
    const int64_t size = alone ? bytes : kSlabBytes;
    allocations_.push_back(place == Place::kHost ? kernels_->allocate_pinned(size) : kernels_->allocate(size));
    if (alone) return {allocations_.back().get(), type, place, rows, cols, cols};
    unused = {allocations_.back().get(), static_cast<size_t>(size)};
  }
  const Matrix matrix{unused.data(), type, place, rows, cols, cols};
  unused = unused.subspan(bytes);
  return matrix;
}

// Takes the highest place, since the lower ones are idle for longer and so can serve more units. It leaves no sliver
// below itself, though: a few large gaps hold more than many small ones.
Matrix Arena::saved_matrix(int unit, int64_t rows, int64_t cols, DType type) {
  const int64_t bytes = aligned_bytes(rows * cols, type);
  for (int64_t i = std::ssize(gaps_) - 1; i >= 0; --i) {
    const int64_t room = std::min(gaps_[i].end, idle_bytes_[unit]) - gaps_[i].begin;
    if (room < bytes) continue;
    const int64_t end = gaps_[i].begin + (room < 2 * bytes ? bytes : room);
    const Gap above{end, std::exchange(gaps_[i].end, end - bytes)};
    if (above.begin < above.end) gaps_.insert(gaps_.begin() + i + 1, above);
    return {shared_ + end - bytes, type, Place::kDevice, rows, cols, cols};
  }
  return matrix(rows, cols, type);
}

void Arena::share(const Matrix& memory, std::vector<int64_t> idle_bytes) {
  expect(shared_ == nullptr && memory.place == Place::kDevice, "one matrix on the device to share");
  shared_ = memory.data;
  idle_bytes_ = std::move(idle_bytes);
  gaps_ = {{0, std::ssize(memory.bytes())}};
}

}  // namespace shardtune::ops
