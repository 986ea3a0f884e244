#include "shard/home.h"

#include "base/quantity.h"

namespace shardtune::shard {

Home Home::part(Range range) const {
  Home result = *this;
  if (memory_) result.memory_ = range.of(memory_);
  result.file_offset_ += range.first * bytes_of(type());
  return result;
}

void Home::read(ops::Kernels& kernels, int64_t first, const ops::Matrix& values) const {
  expect(values.type == type(), "values of the vector's type");
  if (memory_) {
    kernels.copy(memory_.col_range(first, values.cols), values);
    count_copy(values);
  } else {
    file_->read_at(file_offset_ + first * bytes_of(type()), values.bytes());
    traffic_->disk_read_bytes += std::ssize(values.bytes());
  }
}

void Home::write(ops::Kernels& kernels, int64_t first, const ops::Matrix& values) const {
  expect(values.type == type(), "values of the vector's type");
  if (memory_) {
    kernels.copy(values, memory_.col_range(first, values.cols));
    count_copy(values);
  } else {
    file_->write_at(file_offset_ + first * bytes_of(type()), values.bytes());
    traffic_->disk_written_bytes += std::ssize(values.bytes());
  }
}

void Home::count_copy(const ops::Matrix& values) const {
  if (!on_device() && values.place == ops::Place::kDevice) traffic_->host_bytes += std::ssize(values.bytes());
}

Homes::Homes(const StoreOptions& options, ops::Arena& arena, Traffic& traffic)
    : offload_(options.offload), arena_(arena), traffic_(traffic) {
  if (offload_ != Offload::kDisk || !arena.is_real() || options.offload_dir.empty()) return;
  // Several ranks may make the folder at once. If none could, making the file says why.
  std::error_code ignored;
  fs::create_directories(options.offload_dir, ignored);
  file_ = File::create_unnamed(options.offload_dir, "offload");
}

Home Homes::make(ops::Purpose purpose, int64_t elements, ops::DType type) {
  Home home;
  home.traffic_ = &traffic_;
  if (offload_ != Offload::kDisk) {
    const ops::Place place = offload_ == Offload::kCpu ? ops::Place::kHost : ops::Place::kDevice;
    home.memory_ = arena_.use_for(purpose).matrix(1, elements, type, place);
    return home;
  }
  constexpr int64_t kPageBytes = 4096;
  const int64_t bytes = round_up(elements * bytes_of(type), kPageBytes);
  home.memory_.type = type;
  home.file_offset_ = disk_bytes_;
  home.file_ = file_ ? &*file_ : nullptr;
  // Taken now, so that a full disk shows before step 1.
  if (file_) file_->reserve(disk_bytes_, bytes);
  disk_bytes_ += bytes;
  return home;
}

}  // namespace shardtune::shard
