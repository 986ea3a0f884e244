#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "model/decoder.h"

namespace shardtune::generate {

using Tokens = std::vector<int32_t>;

struct Request {
  Tokens prompt;  // Not empty.
  int64_t max_tokens = 0;
};

// Hears each request's completion so far after every new token, and returns whether to go on with it.
using TokenListener = std::function<bool(size_t request, std::span<const int32_t> completion)>;

// Greedy decoding with a key and value cache. The requests advance together, so that one reading of the weights serves
// them all. A completion ends before its first stop token. Throws RunError if the model's output is not finite.
std::vector<Tokens> complete(const model::Config& config, model::Decoder& decoder, ops::Kernels& kernels,
                             std::span<const Request> requests, std::span<const int32_t> stop_tokens,
                             const TokenListener& listener = {});

}  // namespace shardtune::generate
