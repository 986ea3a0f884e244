#include "model/saved_inputs.h"

#include <algorithm>
#include <utility>

namespace shardtune::model {
namespace {

constexpr int64_t kBounceElements = 1 << 20;

}  // namespace

SavedInputs::SavedInputs(const InputOffload& offload, int64_t count, int64_t rows, int64_t cols, ops::Kernels& kernels,
                         ops::Arena& arena)
    : count_(count),
      slot_bytes_(rows * cols * bytes_of(ops::DType::kF32)),
      kernels_(kernels),
      copier_(kernels.another()),
      worker_(ops::run_kernels_on_this_thread_only) {
  const auto pinned = [&](ops::Purpose purpose, int64_t elements) {
    return arena.use_for(purpose).matrix(1, elements, ops::DType::kF32, ops::Place::kHost);
  };
  if (offload.to == InputOffload::To::kHost) {
    for (int64_t slot = 0; slot < count; ++slot) on_host_.push_back(pinned(ops::Purpose::kActivations, rows * cols));
    return;
  }
  bounce_ = pinned(ops::Purpose::kTransfers, std::min(rows * cols, kBounceElements));
  disk_bytes_ = count * slot_bytes_;
  if (!arena.is_real() || disk_bytes_ == 0) return;
  // Several ranks may make the folder at once. If none could, making the file says why.
  std::error_code ignored;
  fs::create_directories(offload.folder, ignored);
  file_ = File::create_unnamed(offload.folder, "offload");
  // Taken now, so that a full disk shows before step 1.
  file_->reserve(0, disk_bytes_);
}

void SavedInputs::start(int64_t slot, const ops::Matrix& values, bool saves) {
  if (values.size() == 0) return;
  moved_bytes_ += std::ssize(values.bytes());
  worker_.submit([this, slot, all = values.flat(), saves, ready = kernels_.mark()] {
    copier_->follow(ready);
    if (file_) {
      move_with_file(*file_, slot * slot_bytes_, all, saves);
    } else {
      const ops::Matrix room = on_host_[slot].col_range(0, all.cols);
      copier_->start_copy(saves ? all : room, saves ? room : all);
    }
    end_ = copier_->mark();
  });
}

void SavedInputs::move_with_file(const File& file, int64_t offset, const ops::Matrix& values, bool saves) const {
  if (copier_->is_on_host())
    return saves ? file.write_at(offset, values.bytes()) : file.read_at(offset, values.bytes());
  for (int64_t first = 0; first < values.cols; first += bounce_.cols) {
    const ops::Matrix part = values.col_range(first, std::min(bounce_.cols, values.cols - first));
    const ops::Matrix room = bounce_.col_range(0, part.cols);
    const int64_t at = offset + first * bytes_of(values.type);
    if (!saves) file.read_at(at, room.bytes());
    copier_->start_copy(saves ? part : room, saves ? room : part);
    copier_->finish();
    if (saves) file.write_at(at, room.bytes());
  }
}

void SavedInputs::wait() {
  worker_.wait_for_all();
  if (end_) kernels_.follow(std::exchange(end_, {}));
}

}  // namespace shardtune::model
