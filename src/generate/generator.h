#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "comm/group.h"
#include "generate/sampling.h"
#include "model/decoder.h"

// Generating text: batched decoding, sampling, and turning tokens back into text as they come.
namespace shardtune::generate {

using Tokens = std::vector<int32_t>;

struct Request {
  int64_t cache_rows() const { return std::ssize(prompt) + max_tokens; }

  Tokens prompt;  // Not empty.
  int64_t max_tokens = 0;
  uint64_t lane = 0;  // Requests with the same seed sample independently if these differ.
};

// What a rank generates at once.
struct Room {
  // For any `at_once` of the requests with these `cache_rows`.
  static Room for_any(std::vector<int64_t> rows, int64_t at_once);

  int64_t bytes(const model::Config& config, ops::DType compute) const;

  int64_t requests = 0;
  int64_t cache_rows = 0;
};

struct Listeners {
  // Hears each of this rank's completions after every new token, and returns whether to go on with it.
  std::function<bool(size_t request, std::span<const int32_t> completion)> on_token;
  // Hears the model's own logits [vocabulary] before each of those tokens is chosen, and before a stop token.
  std::function<void(size_t request, std::span<const float> logits)> on_logits;
  // Hears each of this rank's completions once it is whole.
  std::function<void(size_t request, std::span<const int32_t> completion)> on_end;
  // Called on every rank after each pass, with the requests that all have finished.
  std::function<void(int64_t finished)> on_pass;
};

// Decoding with a key and value cache. Requests advance together, so that one reading of the weights serves them all.
class Generator {
 public:
  Generator(const model::Config& config, model::Decoder& decoder, ops::Kernels& kernels, const Room& room);

  // Every rank passes all the requests, works on its share of them and gets all the completions. A completion ends
  // before its first stop token. Throws RunError if the model's output is not finite.
  std::vector<Tokens> complete(std::span<const Request> requests, std::span<const int32_t> stop_tokens,
                               const Sampling& sampling, comm::Group& group, const Listeners& listeners = {});

  const Room& room() const { return room_; }

 private:
  struct Text;

  std::vector<Text> start_round(std::span<const Request> requests, size_t first, size_t stride);
  std::vector<Text*> run_pass(std::span<Text> texts);

  model::Decoder& decoder_;
  ops::Kernels& kernels_;
  Room room_;
  int64_t long_from_;  // The length at which LongRoPE changes every key.
  int64_t position_limit_;
  ops::Arena arena_;
  model::DecodingState state_;
  ops::Matrix logits_;
  std::vector<float> host_logits_;
  unit::PackedBatch batch_;
  Tokens cached_;  // What the cache starts with, which a chat's next turn need not compute again.
};

}  // namespace shardtune::generate
