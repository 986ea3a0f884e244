#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <memory>

#include "base/error.h"

namespace shardtune {

// Zeroed values that processes forked from now on share with this one.
template <typename T>
std::shared_ptr<T[]> share_with_children(size_t count) {
  const size_t bytes = count * sizeof(T);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw RunError("cannot map shared memory: {}", std::strerror(errno));
  return {static_cast<T*>(memory), [bytes](T* start) { munmap(start, bytes); }};
}

}  // namespace shardtune
