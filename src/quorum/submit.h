#pragma once

#include <future>
#include <memory>

#include "base/worker.h"

namespace shardtune::quorum {

// The job's exception goes to its future, so the worker carries on with the next.
template <typename Job>
auto submit(Worker& worker, Job job) {
  const auto task = std::make_shared<std::packaged_task<decltype(job())()>>(std::move(job));
  auto result = task->get_future();
  worker.submit([task] { (*task)(); });
  return result;
}

}  // namespace shardtune::quorum
