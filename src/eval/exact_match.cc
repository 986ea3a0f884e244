#include "eval/exact_match.h"

#include <algorithm>

#include "base/progress.h"
#include "generate/generator.h"

namespace shardtune::eval {
namespace {

constexpr int64_t kAnswersAtOnce = 32;
// An answer much longer than the expected one cannot match it. This leaves room to see what it was going to say.
constexpr int64_t kSpareTokens = 16;

std::string trimmed(const std::string& text) {
  constexpr const char* kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

// The last run of trained tokens, as [begin, end). The first token is always left as a prompt.
std::pair<int64_t, int64_t> last_answer(const data::Sample& sample) {
  int64_t end = sample.size();
  while (sample.labels[end - 1] == data::kUntrained) --end;
  int64_t begin = end;
  while (begin > 1 && sample.labels[begin - 1] != data::kUntrained) --begin;
  return {begin, end};
}

}  // namespace

std::vector<Prediction> predict_answers(const data::Dataset& samples, const generate::CompletionText& text,
                                        const model::Config& config, model::Decoder& decoder, ops::Kernels& kernels) {
  std::vector<Prediction> predictions(samples.size());
  Progress progress("answer", samples.size());
  for (int64_t first = 0; first < samples.size(); first += kAnswersAtOnce) {
    const int64_t count = std::min(kAnswersAtOnce, samples.size() - first);
    std::vector<generate::Request> requests;
    for (int64_t i = first; i < first + count; ++i) {
      const data::Sample sample = samples[i];
      const auto [begin, end] = last_answer(sample);
      const auto answer = sample.labels.subspan(begin, end - begin);
      const auto stop = std::ranges::find_first_of(answer, text.stop_tokens());
      const generate::CompletionText::Decoded expected = text.decode({answer.begin(), stop});
      // Of an answer that max_length cut, only the start can be compared.
      const int64_t spare = stop != answer.end() || expected.stopped ? kSpareTokens : 0;
      requests.push_back({{sample.input_ids.begin(), sample.input_ids.begin() + begin}, end - begin + spare});
      predictions[i].expected = trimmed(expected.text);
    }
    const std::vector<generate::Tokens> answers =
        generate::complete(config, decoder, kernels, requests, text.stop_tokens());
    for (int64_t i = 0; i < count; ++i) predictions[first + i].answer = trimmed(text.decode(answers[i]).text);
    progress.update(first + count, fmt::format("{}/{} samples", first + count, samples.size()));
  }
  return predictions;
}

}  // namespace shardtune::eval
