#include "generate/generator.h"

#include <gmock/gmock.h>

#include <set>

#include "generate/tiny_sampling.h"
#include "step/thread_ranks.h"

namespace shardtune::generate {
namespace {

using ::testing::ElementsAre;
using testing::expect_same_samples;
using ::testing::HasSubstr;
using testing::random_ids;
using ::testing::ThrowsMessage;
using testing::tiny_family;
using testing::TinyModel;
using testing::TinyRound;

// With room for a whole text in one pass, as the trainer needs.
testing::TinySettings for_scoring(testing::TinySettings settings) {
  settings.batching = {200};
  return settings;
}

class Generating : public ::testing::TestWithParam<const char*> {
 protected:
  Completion alone(const Request& request, const Tokens& stop_tokens = {}, const Sampling& sampling = {}) {
    Generator generator(tiny_.architecture.config, tiny_.decoder, *tiny_.kernels, {1, request.cache_rows()});
    return generator.complete({&request, 1}, stop_tokens, sampling, alone_).front();
  }

  RunningBatch growing_batch(int64_t bytes = 1 << 30) {
    return {tiny_.architecture.config, tiny_.decoder, *tiny_.kernels, {}, Growth{4, bytes}};
  }

  static int64_t passes_to_finish(RunningBatch& batch) {
    int64_t passes = 0;
    for (; batch.size() > 0; ++passes) batch.advance();
    return passes;
  }

  void expect_trainers_log_probs(const Request& request, const Completion& completion) {
    Tokens text = request.prompt;
    text.insert(text.end(), completion.tokens.begin(), completion.tokens.end());
    if (completion.stop_token) text.push_back(*completion.stop_token);
    Tokens labels = text;
    std::fill_n(labels.begin(), request.prompt.size(), -1);
    unit::PackedBatch batch;
    batch.add({text, labels});
    const std::span<const float> scores = trainer_.decoder.score({&batch, 1});
    EXPECT_THAT(completion.log_probs, ::testing::Pointwise(::testing::FloatNear(1e-4F), scores));
  }

  comm::Alone alone_;
  TinyModel tiny_{tiny_family(GetParam()), alone_};
  TinyModel trainer_{for_scoring(tiny_family(GetParam())), alone_};
  TinyRound round_;
};

TEST_P(Generating, LogProbabilitiesAreTheTrainers) {
  const std::vector<Completion> completions = round_.run(tiny_, alone_);
  std::set<Tokens> different;
  for (size_t i = 0; i < completions.size(); ++i) {
    expect_trainers_log_probs(round_.requests[i], completions[i]);
    EXPECT_EQ(completions[i].stop_token.has_value(), std::ssize(completions[i].tokens) < round_.requests[i].max_tokens);
    different.insert(completions[i].tokens);
  }
  EXPECT_GT(different.size(), round_.lengths.size());
}

TEST_P(Generating, ABatchGivesWhatItsTextsWouldAlone) {
  std::vector<Completion> want;
  want.reserve(round_.requests.size());
  for (const Request& request : round_.requests) want.push_back(alone(request, round_.stop_tokens, round_.sampling));
  expect_same_samples(round_.run(tiny_, alone_), want);

  // With no room to keep a prompt, and so few rows that texts wait for a gap.
  Generator cramped(tiny_.architecture.config, tiny_.decoder, *tiny_.kernels, {5, 160});
  expect_same_samples(cramped.complete(round_.requests, round_.stop_tokens, round_.sampling, alone_), want);

  // With a room that grows while texts run, or that may not.
  for (const int64_t bytes : {1 << 30, 1}) {
    RunningBatch batch = growing_batch(bytes);
    std::vector<Completion> got(want.size());
    for (size_t i = 0; i < want.size(); ++i) {
      batch.add({.request = round_.requests[i],
                 .sampling = round_.sampling,
                 .stop_tokens = round_.stop_tokens,
                 .on_end = [&, i](Completion completion) { got[i] = std::move(completion); }});
      if (i % 2 == 0) batch.advance();
    }
    passes_to_finish(batch);
    expect_same_samples(got, want);
    EXPECT_EQ(batch.room().cache_rows > 2 * (130 + TinyRound::kMostTokens), bytes > 1);
  }
}

TEST_P(Generating, AChatsNextTurnGoesOnFromItsCache) {
  RunningBatch batch = growing_batch();
  Request turn{random_ids(0, 150, 300), 4};
  Completion answer;
  const auto on_end = [&](Completion completion) { answer = std::move(completion); };
  batch.add({.request = turn, .on_end = on_end});
  EXPECT_EQ(passes_to_finish(batch), 5);
  turn.prompt.insert(turn.prompt.end(), answer.tokens.begin(), answer.tokens.end());
  turn.prompt.push_back(7);
  batch.add({.request = turn, .on_end = on_end});
  EXPECT_EQ(passes_to_finish(batch), 4);
  expect_trainers_log_probs(turn, answer);
}

INSTANTIATE_TEST_SUITE_P(Families, Generating, ::testing::ValuesIn(testing::kDecodingFamilies));

using Batching = Generating;

TEST_P(Batching, NoTextWaitsForTheLongest) {
  std::vector<Request> requests = {{{1, 2}, 20}};
  for (int32_t i = 0; i < 10; ++i) requests.push_back({{3 + i, 4}, 2});
  int64_t passes = 0;
  Generator generator(tiny_.architecture.config, tiny_.decoder, *tiny_.kernels, {2, 26});
  generator.complete(requests, {}, {}, alone_, {.on_pass = [&](int64_t /*finished*/) { ++passes; }});
  EXPECT_EQ(passes, 20);
}

// A pass takes 100 tokens, so the stem takes two. Then each pair of completions takes a pass for each of its tokens.
TEST_P(Batching, APromptIsComputedOnceForAllItsCompletions) {
  const std::vector<Request> requests(6, {random_ids(0, 190, 300), 3});
  int64_t passes = 0;
  Generator generator(tiny_.architecture.config, tiny_.decoder, *tiny_.kernels, Room::for_groups({190}, 6, 3, 2));
  generator.complete(requests, {}, {}, alone_, {.on_pass = [&](int64_t /*finished*/) { ++passes; }});
  EXPECT_EQ(passes, 2 + 3 * 3);
}

TEST_P(Batching, TheOthersGoOnWhenTheTextThatComputesTheirPromptIsGivenUp) {
  RunningBatch batch = growing_batch();
  const Request request{random_ids(0, 150, 300), 3};
  bool has_left = false;
  std::vector<Completion> ended;
  const auto on_end = [&](Completion completion) { ended.push_back(std::move(completion)); };
  batch.add({.request = request, .is_given_up = [&] { return has_left; }, .on_end = on_end});
  batch.add({.request = request, .on_end = on_end});
  batch.advance();
  has_left = true;
  passes_to_finish(batch);
  expect_same_samples(ended, std::array{Completion(), alone(request)});
}

TEST_P(Batching, NothingIsKeptOnceTheWeightsMayHaveChanged) {
  const std::vector<Request> requests(3, {random_ids(0, 9, 300), 3});
  Generator generator(tiny_.architecture.config, tiny_.decoder, *tiny_.kernels, Room::for_groups({9}, 3, 3, 1));
  generator.complete(requests, {}, {}, alone_);
  const Tokens& text = requests.front().prompt;
  const step::Totals totals = tiny_.stepper.compute(std::vector<unit::Sample>{{{text, text}}});
  tiny_.stepper.commit(totals, {}, 1, 0.1);
  expect_same_samples(generator.complete(requests, {}, {}, alone_), std::vector(3, alone(requests.front())));
}

TEST_P(Batching, LogitsThatAreNotFiniteAreRefused) {
  tiny_.lender.spoil = [](unit::UnitView& view) { *view.parameters[0].weight.row<float>(0) = std::nanf(""); };
  EXPECT_THAT([&] { alone({{1, 2}, 3}); }, ThrowsMessage<RunError>(HasSubstr("not finite")));
}

TEST_P(Batching, RanksSampleWhatOneDoes) {
  const std::vector<Completion> want = round_.run(tiny_, alone_);
  for (const auto [ranks, holds] : {std::pair{2, false}, {2, true}, {4, false}}) {
    testing::TinySettings settings = tiny_family(GetParam());
    settings.store.strategy = shard::Strategy::kOptimGradsParams;
    settings.store.holds_round = holds;
    testing::on_thread_ranks(ranks, [&](comm::Group& group) {
      ops::run_kernels_on_this_thread_only();
      TinyModel own(settings, group);
      std::vector<Completion> heard(want.size());
      const Listeners listeners{.on_completion = [&](size_t i, const Completion& one) { heard[i] = one; },
                                .on_pass = [&](int64_t /*finished*/) { group.barrier(); }};
      const std::vector<Completion> got = round_.run(own, group, listeners);
      expect_same_samples(got, want);
      EXPECT_EQ(heard, group.rank() == 0 ? got : std::vector<Completion>(want.size()));
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Families, Batching, ::testing::Values("mistral", "qwen3_5_text"));

TEST(RequestsOfRank, APromptStaysOnOneRankUnlessOthersWouldIdle) {
  std::vector<Request> requests;
  for (const int32_t id : {1, 1, 2, 2, 3, 3}) requests.push_back({{id}});
  EXPECT_THAT(requests_of_rank(requests, 0, 2), ElementsAre(0, 1, 4));
  EXPECT_THAT(requests_of_rank(requests, 1, 2), ElementsAre(2, 3, 5));
  EXPECT_THAT(requests_of_rank(requests, 2, 3), ElementsAre(4, 5));
  EXPECT_THAT(requests_of_rank(requests, 3, 6), ElementsAre(3));
}

using LongRope = Generating;

// Its frequencies change for all of a text once that has 13 tokens.
TEST_P(LongRope, EachTokenIsPredictedAsFromTheWholeTextSoFar) {
  const std::vector<Completion> completions = round_.run(tiny_, alone_);
  for (size_t i = 0; i < completions.size(); ++i) {
    Tokens text = round_.requests[i].prompt;
    if (text.size() > 12 || text.size() + TinyRound::kMostTokens <= 12)
      expect_trainers_log_probs(round_.requests[i], completions[i]);
    for (size_t j = 0; const int32_t token : completions[i].tokens) {
      RunningBatch batch = growing_batch();
      const auto on_logits = [&](std::span<const float> logits) {
        double sum = 0;
        for (const double logit : logits) sum += std::exp(logit);
        EXPECT_NEAR(completions[i].log_probs[j++], logits[token] - std::log(sum), 1e-4);
      };
      batch.add({.request = {text, 1}, .on_logits = on_logits});
      passes_to_finish(batch);
      text.push_back(token);
    }
  }
  EXPECT_GT(completions.front().tokens.size(), 3);
}

INSTANTIATE_TEST_SUITE_P(Families, LongRope, ::testing::Values("phi3"));

using LearntPositions = Generating;

TEST_P(LearntPositions, EndATextAndRefuseALongerPrompt) {
  EXPECT_EQ(alone({random_ids(0, 198, 300), 20}).tokens.size(), 3);
  EXPECT_THAT([&] { alone({random_ids(0, 201, 300), 1}); },
              ThrowsMessage<InputError>(HasSubstr("positions for only 200")));
}

INSTANTIATE_TEST_SUITE_P(Families, LearntPositions, ::testing::Values("gpt2"));

}  // namespace
}  // namespace shardtune::generate
