#pragma once

#include "ops/memory.h"

namespace shardtune::ops::tuned {

// Working memory that grows to the largest request and then stays.
class Scratch {
 public:
  // Valid until the next call, and holds whatever its last user left.
  template <typename T>
  T* get(int64_t count) {
    const int64_t bytes = count * static_cast<int64_t>(sizeof(T));
    if (bytes > bytes_ || !memory_) {
      // Pages are free until touched, so room to grow costs nothing.
      bytes_ = 2 * bytes;
      memory_ = allocate_host(bytes_);
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  Allocation memory_;
  int64_t bytes_ = 0;
};

}  // namespace shardtune::ops::tuned
