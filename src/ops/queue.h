#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "ops/matrix.h"
#include "ops/memory.h"

namespace shardtune::ops {

// A point in a queue's work. The default one needs no waiting.
using Mark = std::shared_ptr<void>;

// Work for a device, done in order, and perhaps long after it is asked for. Queues run beside each other, in no order
// but what marks give. On a CPU each call has done its work when it returns, which is what the defaults here assume.
class Queue {
 public:
  virtual ~Queue() = default;

  // Whether the host can touch Place::kDevice.
  virtual bool is_on_host() const { return true; }

  // Zeroed memory on the device, and on the host for `start_copy`.
  virtual Allocation allocate(int64_t bytes) { return allocate_host(bytes); }
  virtual Allocation allocate_pinned(int64_t bytes) { return allocate_host(bytes); }

  // The end of what has been asked for so far.
  virtual Mark mark() { return {}; }

  // What is asked for from now on starts after `mark`. The host does not wait.
  virtual void follow(const Mark& /*mark*/) {}

  // The host waits for all that has been asked for.
  virtual void finish() {}

  // Calls `work` so that what it starts on the device joins this queue.
  virtual void enqueue(const std::function<void()>& work) { work(); }

  // Copies between contiguous matrices of one type without waiting. One on the host must be pinned, and the host must
  // leave it alone until `finish`.
  virtual void start_copy(Matrix in, Matrix out) = 0;
};

}  // namespace shardtune::ops
