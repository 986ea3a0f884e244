#include "generate/generator.h"

#include <algorithm>
#include <numeric>

namespace shardtune::generate {
namespace {

// Request i is that of rank i modulo the ranks.
void share(std::span<Tokens> completions, comm::Group& group) {
  for (size_t i = 0; group.size() > 1 && i < completions.size(); ++i) {
    Tokens& tokens = completions[i];
    const std::string bytes =
        group.broadcast({reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(int32_t)},
                        static_cast<int>(i % group.size()));
    tokens.resize(bytes.size() / sizeof(int32_t));
    std::ranges::copy(bytes, reinterpret_cast<char*>(tokens.data()));
  }
}

// The length at which a text's frequencies change, so that all of it must go through the model again; or 0.
int64_t long_rope_from(const model::Config& config) {
  int64_t length = 0;
  for (const model::Rope* rope : config.ropes()) length = std::max(length, rope->long_from);
  return length;
}

}  // namespace

struct Generator::Text {
  size_t request = 0;
  Tokens tokens;
  int64_t cache_row = 0;
  int64_t cached = 0;  // How many of the tokens have been through the model.
  bool done = false;
};

Room Room::for_any(std::vector<int64_t> rows, int64_t at_once) {
  std::ranges::sort(rows, std::greater());
  const int64_t count = std::min(at_once, std::ssize(rows));
  return {count, std::accumulate(rows.begin(), rows.begin() + count, int64_t{0})};
}

int64_t Room::bytes(const model::Config& config, ops::DType compute) const {
  // The logits, and their copy on the host.
  return model::DecodingState::bytes(config, requests, cache_rows, compute) +
         2 * requests * config.vocabulary * bytes_of(ops::DType::kF32);
}

Generator::Generator(const model::Config& config, model::Decoder& decoder, ops::Kernels& kernels, const Room& room)
    : decoder_(decoder),
      kernels_(kernels),
      room_(room),
      long_from_(long_rope_from(config)),
      position_limit_(config.position_limit()),
      arena_(kernels),
      state_(config, arena_, room.requests, room.cache_rows, decoder.options().compute),
      logits_(arena_.matrix(room.requests, config.vocabulary, ops::DType::kF32)),
      host_logits_(logits_.size()) {}

std::vector<Tokens> Generator::complete(std::span<const Request> requests, std::span<const int32_t> stop_tokens,
                                        const Sampling& sampling, comm::Group& group, const Listeners& listeners) {
  for (const Request& request : requests) {
    if (position_limit_ > 0 && std::ssize(request.prompt) > position_limit_) {
      throw InputError("a prompt has {} tokens, but the model has learnt positions for only {}; shorten it",
                       request.prompt.size(), position_limit_);
    }
  }
  std::vector<Tokens> completions(requests.size());
  std::vector<Text> texts;
  size_t next = group.rank();
  int64_t started = 0;
  while (true) {
    while (next < requests.size() && std::ranges::all_of(texts, &Text::done)) {
      texts = start_round(requests, next, group.size());
      next += texts.size() * group.size();
      started += std::ssize(texts);
      for (const Text& text : texts) {
        if (text.done && listeners.on_end) listeners.on_end(text.request, {});
      }
    }
    const std::vector<int64_t> by_rank = group.gather(started - std::ranges::count(texts, false, &Text::done));
    const int64_t finished = std::accumulate(by_rank.begin(), by_rank.end(), int64_t{0});
    if (finished == std::ssize(requests)) break;

    for (int64_t row = 0; Text* text : run_pass(texts)) {
      const std::span logits = std::span(host_logits_).subspan(row++ * logits_.cols, logits_.cols);
      if (text->cached < std::ssize(text->tokens)) continue;
      Tokens& completion = completions[text->request];
      const Request& request = requests[text->request];
      if (listeners.on_logits) listeners.on_logits(text->request, logits);
      const int32_t token = choose_token(logits, text->tokens, sampling, request.lane << 32 | completion.size());
      text->done = std::ranges::find(stop_tokens, token) != stop_tokens.end();
      if (!text->done) {
        text->tokens.push_back(token);
        if (std::ssize(text->tokens) == long_from_) text->cached = 0;
        completion.push_back(token);
        const bool is_refused = listeners.on_token && !listeners.on_token(text->request, completion);
        const bool is_out_of_positions = position_limit_ > 0 && std::ssize(text->tokens) > position_limit_;
        text->done = is_refused || is_out_of_positions || std::ssize(completion) == request.max_tokens;
      }
      if (text->done && listeners.on_end) listeners.on_end(text->request, completion);
    }
    if (listeners.on_pass) listeners.on_pass(finished);
  }
  if (!texts.empty()) cached_.assign(texts[0].tokens.begin(), texts[0].tokens.begin() + texts[0].cached);
  share(completions, group);
  return completions;
}

std::vector<Generator::Text> Generator::start_round(std::span<const Request> requests, size_t first, size_t stride) {
  std::vector<Text> texts;
  int64_t rows = 0;
  for (size_t i = first; i < requests.size() && std::ssize(texts) < room_.requests; i += stride) {
    expect(!requests[i].prompt.empty(), "a prompt");
    texts.push_back(
        {.request = i, .tokens = requests[i].prompt, .cache_row = rows, .done = requests[i].max_tokens == 0});
    rows += requests[i].cache_rows();
  }
  expect(!texts.empty() && rows <= room_.cache_rows, "room for the requests");
  // The last token must go through the model for its logits.
  const std::span known = std::span(texts[0].tokens).first(texts[0].tokens.size() - 1);
  if ((std::ssize(cached_) < long_from_) != (std::ssize(texts[0].tokens) < long_from_)) cached_.clear();
  texts[0].cached = std::ranges::mismatch(known, cached_).in1 - known.begin();
  if (!state_.can_rewind() && texts[0].cached < std::ssize(cached_)) texts[0].cached = 0;
  cached_.clear();
  return texts;
}

// Returns the texts that took part, in the order of their logits. With none it still makes the pass, for the other
// ranks' sake. A prompt that does not fit goes in over several.
std::vector<Generator::Text*> Generator::run_pass(std::span<Text> texts) {
  batch_.clear();
  std::vector<Text*> members;
  for (Text& text : texts) {
    const int64_t count =
        std::min(std::ssize(text.tokens) - text.cached, decoder_.options().micro_batch_tokens - batch_.tokens());
    if (text.done || count == 0) continue;
    batch_.add_continuation(std::span(text.tokens).subspan(text.cached, count), &text - texts.data(), text.cache_row,
                            text.cached, std::ssize(text.tokens));
    text.cached += count;
    members.push_back(&text);
  }
  const ops::Matrix logits = logits_.top(std::ssize(members));
  decoder_.predict(batch_, state_, logits);
  if (!members.empty()) kernels_.copy(logits.flat(), ops::host_matrix(std::span(host_logits_).first(logits.size())));
  return members;
}

}  // namespace shardtune::generate
