#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "comm/group.h"
#include "generate/running_batch.h"

// Generating text: continuous batching, sampling, and turning tokens back into text as they come.
namespace shardtune::generate {

struct Listeners {
  // Hears each of this rank's completions after every new token, and returns whether to go on with it.
  std::function<bool(size_t request, std::span<const int32_t> completion)> on_token;
  // Heard on rank 0 for every rank's completions, soon after each ends.
  std::function<void(size_t request, const Completion&)> on_completion;
  // Called on all ranks together, with the requests that they have finished: after each pass, or twice a second where
  // they need not make their passes in step.
  std::function<void(int64_t finished)> on_pass;
};

// A round of sampling: a list of requests, shared among the ranks' running batches.
class Generator {
 public:
  Generator(const model::Config& config, model::Decoder& decoder, ops::Kernels& kernels, const Room& room);

  // Every rank passes all the requests, works on its share of them and gets all the completions. Adjacent requests with
  // one prompt compute it once. Nothing is kept from call to call, so the weights may change between them. Throws
  // RunError if the model's output is not finite.
  std::vector<Completion> complete(std::span<const Request> requests, std::span<const int32_t> stop_tokens,
                                   const Sampling& sampling, comm::Group& group, const Listeners& listeners = {});

  const Room& room() const { return batch_.room(); }

 private:
  void advance_until_meeting(const comm::Group& group);

  model::Decoder& decoder_;
  RunningBatch batch_;
};

// The indices of a rank's requests. Those with one prompt stay together, but for the last few prompts, which would
// leave some ranks idle and are cut into equal parts.
std::vector<size_t> requests_of_rank(std::span<const Request> requests, int rank, int ranks);

}  // namespace shardtune::generate
