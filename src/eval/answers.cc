#include "eval/answers.h"

#include <algorithm>

#include "base/caller.h"
#include "base/progress.h"
#include "base/quantity.h"
#include "data/text_tools.h"
#include "eval/metrics.h"

namespace shardtune::eval {
namespace {

// An answer much longer than the expected one cannot match it. This leaves room to see what it was going to say.
constexpr int64_t kSpareTokens = 16;
constexpr int64_t kOpenEndedTokens = 256;

int64_t most_tokens(const recipe::EvalOptions& options, int64_t expected) {
  const bool is_open_ended = wants(options, "bleu") || wants(options, "sentence_bleu") || wants(options, "judge") ||
                             !Caller::get().metrics().empty();
  return options.max_tokens.value_or(std::max(expected + kSpareTokens, is_open_ended ? kOpenEndedTokens : 0));
}

int64_t answered(const data::Dataset& samples, const recipe::EvalOptions& options) {
  if (samples.is_labelled() || samples.task() == data::Task::kPrompts || !wants_answers(options)) return 0;
  return std::min(options.answers.value_or(samples.size()), samples.size());
}

}  // namespace

std::pair<int64_t, int64_t> last_answer(const data::Sample& sample) {
  int64_t end = sample.size();
  while (sample.labels[end - 1] == data::kUntrained) --end;
  int64_t begin = end;
  while (begin > 1 && sample.labels[begin - 1] != data::kUntrained) --begin;
  return {begin, end};
}

generate::Room answer_room(const data::Dataset& samples, const recipe::EvalOptions& options, int ranks) {
  std::vector<int64_t> rows(answered(samples, options));
  for (int64_t i = 0; int64_t& needed : rows) {
    const auto [begin, end] = last_answer(samples[i++]);
    needed = begin + most_tokens(options, end - begin);
  }
  return generate::Room::for_any(rows, std::min(options.batch, ceil_div(std::ssize(rows), ranks)));
}

generate::Room answer_room(int64_t length, const recipe::EvalOptions& options) {
  const int64_t requests =
      wants_answers(options) ? std::min(options.batch, options.answers.value_or(options.batch)) : 0;
  return {requests, requests * (length + most_tokens(options, 0))};
}

std::vector<Answer> write_answers(const data::Dataset& samples, const recipe::EvalOptions& options,
                                  const generate::CompletionText& text, generate::Generator& generator,
                                  comm::Group& group, const std::function<void()>& between_passes) {
  std::vector<Answer> answers(answered(samples, options));
  std::vector<generate::Request> requests;
  for (int64_t i = 0; Answer& answer : answers) {
    const data::Sample sample = samples[i++];
    const auto [begin, end] = last_answer(sample);
    const auto prompt = sample.input_ids.first(begin);
    const auto wanted = sample.labels.subspan(begin, end - begin);
    const auto stop = std::ranges::find_first_of(wanted, text.stop_tokens());
    const generate::CompletionText::Decoded expected = text.decode({wanted.begin(), stop});
    const int64_t most = most_tokens(options, end - begin);
    // Of an answer that max_length cut, only the start can be compared.
    const bool is_whole = stop != wanted.end() || expected.stopped;
    requests.push_back({{prompt.begin(), prompt.end()}, is_whole ? most : std::min(most, end - begin)});
    answer.prompt = data::trimmed(text.format().tokenizer().decode(prompt, /*skip_special=*/true));
    answer.expected = data::trimmed(expected.text);
    answer.accepted = {answer.expected};
  }

  Progress progress("answer", std::ssize(answers));
  const auto show = [&](int64_t done) { progress.update(done, fmt::format("{}/{} samples", done, answers.size())); };
  generate::Listeners listeners{.on_pass = [&](int64_t finished) {
    between_passes();
    if (finished > 0 && finished < std::ssize(answers)) show(finished);
  }};
  if (!text.format().stop_text().empty())
    listeners.on_token = [&](size_t /*request*/, std::span<const int32_t> so_far) {
      return !text.decode(so_far).stopped;
    };
  const std::vector<generate::Completion> written =
      generator.complete(requests, text.stop_tokens(), {}, group, listeners);
  show(std::ssize(answers));
  for (size_t i = 0; i < answers.size(); ++i) answers[i].written = data::trimmed(text.decode(written[i].tokens).text);
  return answers;
}

}  // namespace shardtune::eval
