#include "generate/generator.h"

#include <bit>
#include <chrono>

namespace shardtune::generate {
namespace {

// At a meeting a rank waits for the end of the others' pass, so they meet seldom. What is sampled does not depend on
// it.
constexpr auto kTimeBetweenMeetings = std::chrono::milliseconds(500);

// Completions that have ended, as the words in which they go to the other ranks.
void write_completion(size_t request, const Completion& completion, std::vector<int64_t>& words) {
  words.insert(words.end(), {static_cast<int64_t>(request), std::ssize(completion.tokens),
                             completion.stop_token.value_or(-1), std::bit_cast<int64_t>(completion.entropy)});
  words.insert(words.end(), completion.tokens.begin(), completion.tokens.end());
  for (const float log_prob : completion.log_probs) words.push_back(std::bit_cast<int32_t>(log_prob));
}

// Takes one from the front of `words`, and returns its request.
size_t read_completion(std::span<const int64_t>& words, std::span<Completion> completions) {
  const auto take = [&] { return std::exchange(words, words.subspan(1)).front(); };
  const size_t request = take();
  Completion& completion = completions[request];
  completion.tokens.resize(take());
  if (const int64_t stop_token = take(); stop_token >= 0) completion.stop_token = stop_token;
  completion.entropy = std::bit_cast<double>(take());
  completion.log_probs.resize(completion.tokens.size() + (completion.stop_token ? 1 : 0));
  for (int32_t& token : completion.tokens) token = static_cast<int32_t>(take());
  for (float& log_prob : completion.log_probs) log_prob = std::bit_cast<float>(static_cast<int32_t>(take()));
  return request;
}

}  // namespace

std::vector<size_t> requests_of_rank(std::span<const Request> requests, int rank, int ranks) {
  std::vector<size_t> starts;  // Of each prompt's requests, and then their end.
  for (size_t i = 0; i <= requests.size(); ++i) {
    if (i == 0 || i == requests.size() || requests[i].prompt != requests[i - 1].prompt) starts.push_back(i);
  }
  std::vector<size_t> own;
  const auto take = [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) own.push_back(i);
  };
  const size_t dealt = (starts.size() - 1) / ranks * ranks;
  for (size_t prompt = rank; prompt < dealt; prompt += ranks) take(starts[prompt], starts[prompt + 1]);
  const size_t rest = requests.size() - starts[dealt];
  take(starts[dealt] + rest * rank / ranks, starts[dealt] + rest * (rank + 1) / ranks);
  return own;
}

Generator::Generator(const model::Config& config, model::Decoder& decoder, ops::Kernels& kernels, const Room& room)
    : decoder_(decoder), batch_(config, decoder, kernels, room) {}

std::vector<Completion> Generator::complete(std::span<const Request> requests, std::span<const int32_t> stop_tokens,
                                            const Sampling& sampling, comm::Group& group, const Listeners& listeners) {
  for (const Request& request : requests) batch_.check(request);
  std::vector<Completion> completions(requests.size());
  if (requests.empty()) return completions;
  int64_t finished = 0;
  const auto count = [&](size_t request) {
    ++finished;
    if (group.rank() == 0 && listeners.on_completion) listeners.on_completion(request, completions[request]);
  };
  std::vector<int64_t> news;  // Since the last meeting.

  batch_.clear();
  for (const size_t i : requests_of_rank(requests, group.rank(), group.size())) {
    Order order{requests[i], sampling, {stop_tokens.begin(), stop_tokens.end()}};
    if (listeners.on_token)
      order.on_token = [&, i](std::span<const int32_t> so_far) { return listeners.on_token(i, so_far); };
    order.on_end = [&, i](Completion completion) {
      write_completion(i, completion, news);
      completions[i] = std::move(completion);
      count(i);
    };
    batch_.add(std::move(order));
  }

  const Round round(decoder_);
  while (finished < std::ssize(requests)) {
    advance_until_meeting(group);
    const std::vector<std::vector<int64_t>> by_rank = group.gather_spans<int64_t>(news);
    news.clear();
    for (int rank = 0; rank < group.size(); ++rank) {
      for (std::span words = by_rank[rank]; rank != group.rank() && !words.empty();)
        count(read_completion(words, completions));
    }
    if (listeners.on_pass) listeners.on_pass(finished);
  }
  return completions;
}

void Generator::advance_until_meeting(const comm::Group& group) {
  if (group.size() == 1 || !decoder_.holds_round()) return batch_.advance();
  const auto meeting = std::chrono::steady_clock::now() + kTimeBetweenMeetings;
  while (batch_.size() > 0 && std::chrono::steady_clock::now() < meeting) batch_.advance();
}

}  // namespace shardtune::generate
