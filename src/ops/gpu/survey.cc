// What GPUs there are. A child asks the driver, since a process that has started it can fork no ranks.
#include <algorithm>
#include <limits>

#include "base/process.h"
#include "base/shared_memory.h"
#include "base/torch_library.h"
#include "ops/gpu.h"
#include "ops/gpu/driver.h"

namespace shardtune::ops {
namespace {

struct Answer {
  int count = 0;
  bool have_bf16 = true;
  int64_t free_bytes = std::numeric_limits<int64_t>::max();
  bool is_complete = false;
};

// Throws RunError with what the driver said.
template <typename Question>
Answer ask_in_a_child(const Question& question) {
  const std::shared_ptr<Answer[]> answer = share_with_children<Answer>(1);
  answer[0] = {};
  ForkedProcess child({.name = "a process to look for GPUs"}, [&](const ForkedProcess& /*self*/) {
    question(answer[0]);
    answer[0].is_complete = true;
  });
  child.wait();
  if (answer[0].is_complete) return answer[0];
  const std::string error = child.last_words();
  throw RunError("{}", error.empty() ? "the GPU's driver crashed; see nvidia-smi" : error);
}

Gpus survey() {
  if (!torch_library::why_no_cuda()) torch_library::load();  // Once, and not in each child.
  try {
    const Answer answer = ask_in_a_child([](Answer& found) {
      found.count = gpu::driver::count();
      for (int index = 0; index < found.count; ++index)
        found.have_bf16 = found.have_bf16 && gpu::driver::has_bf16(index);
    });
    return {answer.count, answer.have_bf16};
  } catch (const RunError& error) {
    return {.why_none = error.what()};
  }
}

}  // namespace

const Gpus& find_gpus() {
  static const Gpus gpus = survey();
  return gpus;
}

int64_t least_free_gpu_bytes(int first_gpus) {
  const auto question = [&](Answer& found) {
    for (int index = 0; index < first_gpus; ++index)
      found.free_bytes = std::min(found.free_bytes, gpu::driver::free_bytes(index));
  };
  return ask_in_a_child(question).free_bytes;
}

}  // namespace shardtune::ops
