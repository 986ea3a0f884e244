#include "shard/storage.h"

#include "base/quantity.h"

namespace shardtune::shard {

namespace {

using ops::Matrix;

bool host_can_touch(const ops::Kernels& kernels, const Matrix& values) {
  return values.place == ops::Place::kHost || kernels.is_on_host();
}

// Calls body(range, host memory for it) on the tiles of a vector that is on a GPU.
template <typename Body>
void for_each_bounce(const Matrix& values, const Body& body) {
  thread_local std::vector<float> memory(kTileElements);
  for_each_range(values.cols, kTileElements, [&](Range range) {
    body(range, as_vector(ops::host_matrix(std::span(memory)), values.type, range.count));
  });
}

}  // namespace

Storage Storage::part(Range range) const {
  Storage result = *this;
  if (memory_) result.memory_ = range.of(memory_);
  result.memory_.cols = range.count;
  result.file_offset_ += range.first * bytes_of(type());
  return result;
}

Storage Storage::as(ops::DType other) const {
  expect(bytes_of(other) == bytes_of(type()), "a type of the same width");
  Storage result = *this;
  result.memory_.type = other;
  return result;
}

void Storage::read(ops::Kernels& kernels, int64_t first, const Matrix& values) const {
  expect(values.type == type(), "values of the vector's type");
  if (memory_) return copy(kernels, memory_.col_range(first, values.cols), values, values);
  if (host_can_touch(kernels, values)) {
    file_->read_at(file_offset_ + first * bytes_of(type()), values.bytes());
    traffic_->disk_read_bytes += std::ssize(values.bytes());
    return;
  }
  for_each_bounce(values, [&](Range range, const Matrix& tile) {
    read(kernels, first + range.first, tile);
    kernels.copy(tile, range.of(values));
  });
}

void Storage::write(ops::Kernels& kernels, int64_t first, const Matrix& values) const {
  expect(values.type == type(), "values of the vector's type");
  if (memory_) return copy(kernels, values, memory_.col_range(first, values.cols), values);
  if (host_can_touch(kernels, values)) {
    file_->write_at(file_offset_ + first * bytes_of(type()), values.bytes());
    traffic_->disk_written_bytes += std::ssize(values.bytes());
    return;
  }
  for_each_bounce(values, [&](Range range, const Matrix& tile) {
    kernels.copy(range.of(values), tile);
    write(kernels, first + range.first, tile);
  });
}

// Storage on the host is pinned, and the caller's `values` need not be.
void Storage::copy(ops::Kernels& kernels, const Matrix& in, const Matrix& out, const Matrix& values) const {
  if (values.place == ops::Place::kHost) return kernels.copy(in, out);
  kernels.start_copy(in, out);
  if (!on_device()) traffic_->host_bytes += std::ssize(values.bytes());
}

StorageAllocator::StorageAllocator(const StoreOptions& options, ops::Arena& arena, Traffic& traffic)
    : offload_(options.offload), arena_(arena), traffic_(traffic) {
  if (offload_ != Offload::kDisk || !arena.is_real() || options.offload_dir.empty()) return;
  // Several ranks may make the folder at once. If none could, making the file says why.
  std::error_code ignored;
  fs::create_directories(options.offload_dir, ignored);
  file_ = File::create_unnamed(options.offload_dir, "offload");
}

Storage StorageAllocator::make_in(ops::Place place, ops::Purpose purpose, int64_t elements, ops::DType type) {
  Storage storage;
  storage.traffic_ = &traffic_;
  storage.memory_ = arena_.use_for(purpose).matrix(1, elements, type, place);
  return storage;
}

Storage StorageAllocator::make(ops::Purpose purpose, int64_t elements, ops::DType type) {
  if (offload_ != Offload::kDisk) {
    return make_in(offload_ == Offload::kCpu ? ops::Place::kHost : ops::Place::kDevice, purpose, elements, type);
  }
  expect(file_ || !arena_.is_real(), "a folder to offload to");
  Storage storage;
  storage.traffic_ = &traffic_;
  constexpr int64_t kPageBytes = 4096;
  const int64_t bytes = round_up(elements * bytes_of(type), kPageBytes);
  storage.memory_.type = type;
  storage.memory_.cols = elements;
  storage.file_offset_ = disk_bytes_;
  storage.file_ = file_ ? &*file_ : nullptr;
  // Taken now, so that a full disk shows before step 1.
  if (file_) file_->reserve(disk_bytes_, bytes);
  disk_bytes_ += bytes;
  return storage;
}

}  // namespace shardtune::shard
