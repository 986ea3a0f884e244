#pragma once

#include <optional>

#include "base/file.h"
#include "ops/memory.h"
#include "shard/layout.h"
#include "shard/traffic.h"

namespace shardtune::shard {

// The elements that go to or from a disk at once.
constexpr int64_t kTileElements = 1 << 20;

// On a GPU, a kernel over fewer elements would take less time than starting it does.
constexpr int64_t kGpuTileElements = 16 * kTileElements;

// Where one vector is kept between uses: on the device, on the host or in a file.
class Storage {
 public:
  ops::DType type() const { return memory_.type; }
  int64_t size() const { return memory_.cols; }
  bool on_device() const { return memory_ && memory_.place == ops::Place::kDevice; }

  // Absent if the vector is in a file.
  const ops::Matrix& memory() const { return memory_; }

  // Both share this one's storage.
  Storage part(Range range) const;
  Storage as(ops::DType other) const;  // Of the same width.

  // `values` has the vector's type. If it is on a GPU, the copy may only have joined the kernels' queue.
  void read(ops::Kernels& kernels, int64_t first, const ops::Matrix& values) const;
  void write(ops::Kernels& kernels, int64_t first, const ops::Matrix& values) const;

 private:
  friend class StorageAllocator;
  void copy(ops::Kernels& kernels, const ops::Matrix& in, const ops::Matrix& out, const ops::Matrix& values) const;

  ops::Matrix memory_;
  const File* file_ = nullptr;
  int64_t file_offset_ = 0;
  Traffic* traffic_ = nullptr;
};

// Makes zeroed storage where the offload setting says. The file has no name, so even a killed run leaves none behind.
class StorageAllocator {
 public:
  StorageAllocator(const StoreOptions& options, ops::Arena& arena, Traffic& traffic);

  Storage make(ops::Purpose purpose, int64_t elements, ops::DType type);
  Storage make_in(ops::Place place, ops::Purpose purpose, int64_t elements, ops::DType type);

  int64_t disk_bytes() const { return disk_bytes_; }

 private:
  Offload offload_;
  ops::Arena& arena_;
  Traffic& traffic_;
  std::optional<File> file_;
  int64_t disk_bytes_ = 0;
};

// The memory of `bytes` as a vector of another type.
inline ops::Matrix as_vector(const ops::Matrix& bytes, ops::DType type, int64_t count) {
  expect(count * bytes_of(type) <= std::ssize(bytes.bytes()), "room for the vector");
  return {bytes.data, type, bytes.place, 1, count, count};
}

}  // namespace shardtune::shard
