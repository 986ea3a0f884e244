#include "generate/generator.h"

#include <algorithm>
#include <cmath>

namespace shardtune::generate {
namespace {

struct Text {
  Tokens tokens;
  int64_t cache_row = 0;
  int64_t cached = 0;  // How many of the tokens have been through the model.
  bool done = false;
};

int32_t likeliest(std::span<const float> logits) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    throw RunError("the model's output is not finite; check its weights for NaN or infinity");
  }
  return static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
}

}  // namespace

std::vector<Tokens> complete(const model::Config& config, model::Decoder& decoder, ops::Kernels& kernels,
                             std::span<const Request> requests, std::span<const int32_t> stop_tokens,
                             const TokenListener& listener) {
  std::vector<Text> texts;
  int64_t cache_rows = 0;
  for (const Request& request : requests) {
    expect(!request.prompt.empty(), "a prompt");
    texts.push_back({.tokens = request.prompt, .cache_row = cache_rows, .done = request.max_tokens == 0});
    cache_rows += std::ssize(request.prompt) + request.max_tokens;
  }
  ops::Arena arena(kernels);
  model::KeyValueCache cache(config.layers);
  for (ops::Matrix& layer : cache) layer = arena.matrix(cache_rows, 2 * config.key_width(), decoder.options().compute);
  const ops::Matrix logits = arena.matrix(std::ssize(requests), config.vocabulary, ops::DType::kF32);
  std::vector<float> host_logits(config.vocabulary);

  std::vector<Tokens> completions(requests.size());
  unit::PackedBatch batch;
  std::vector<size_t> members;
  while (true) {
    // A prompt that does not fit goes in over several passes.
    batch.clear();
    members.clear();
    for (size_t i = 0; i < texts.size(); ++i) {
      Text& text = texts[i];
      const int64_t count =
          std::min(std::ssize(text.tokens) - text.cached, decoder.options().micro_batch_tokens - batch.tokens());
      if (text.done || count == 0) continue;
      batch.add_continuation(std::span(text.tokens).subspan(text.cached, count), text.cache_row, text.cached);
      text.cached += count;
      members.push_back(i);
    }
    if (members.empty()) return completions;

    decoder.predict(batch, cache, logits.top(std::ssize(members)));
    for (size_t row = 0; row < members.size(); ++row) {
      const size_t i = members[row];
      Text& text = texts[i];
      if (text.cached < std::ssize(text.tokens)) continue;
      kernels.copy(logits.row_range(row, 1), ops::host_matrix(std::span(host_logits)));
      const int32_t token = likeliest(host_logits);
      text.done = std::ranges::find(stop_tokens, token) != stop_tokens.end();
      if (text.done) continue;
      text.tokens.push_back(token);
      completions[i].push_back(token);
      text.done = (listener && !listener(i, completions[i])) || std::ssize(completions[i]) == requests[i].max_tokens;
    }
  }
}

}  // namespace shardtune::generate
