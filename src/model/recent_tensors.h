#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "weights/tensor_files.h"

namespace shardtune::model {

// Whole tensors whose parts are asked for in turn but lie interleaved in their file, as the experts' B factors do.
class RecentTensors {
 public:
  using Values = std::shared_ptr<const std::vector<float>>;

  // It is kept for the next call, unless this is the last.
  Values read(const weights::TensorFiles& files, const std::string& name, bool is_last) {
    constexpr size_t kStacksInALayer = 2;
    const std::scoped_lock lock(mutex_);
    Values values;
    if (const auto found = std::ranges::find(kept_, name, &Entry::name); found != kept_.end()) {
      values = found->values;
      kept_.erase(found);
    } else {
      if (kept_.size() == kStacksInALayer) kept_.pop_front();
      std::vector<float> all(files.find(name)->elements());
      files.read_floats(name, 0, all);
      values = std::make_shared<const std::vector<float>>(std::move(all));
    }
    if (!is_last) kept_.push_back({name, values});
    return values;
  }

 private:
  struct Entry {
    std::string name;
    Values values;
  };

  std::mutex mutex_;
  std::deque<Entry> kept_;
};

}  // namespace shardtune::model
