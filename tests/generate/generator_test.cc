#include "generate/generator.h"

#include <gmock/gmock.h>

#include "step/tiny_model.h"

namespace shardtune::generate {
namespace {

constexpr int64_t kPositions = 30;

class Generating : public ::testing::TestWithParam<const char*> {
 protected:
  std::vector<Tokens> complete(const std::vector<Request>& requests) {
    Generator generator(tiny_.architecture.config, tiny_.decoder, *tiny_.kernels, {3, 200});
    return generator.complete(requests, {}, {}, alone_);
  }

  comm::Alone alone_;
  testing::TinyModel tiny_{{.config = {{"model_type", GetParam()},
                                       {"sliding_window", 5},
                                       {"linear_num_key_heads", 1},
                                       {"linear_num_value_heads", 2},
                                       {"linear_key_head_dim", 8},
                                       {"linear_value_head_dim", 6},
                                       {"n_embd", 24},
                                       {"n_head", 4},
                                       {"n_layer", 2},
                                       {"n_positions", kPositions}}},
                           alone_};
};

TEST_P(Generating, TheDecodingStateGivesWhatTheWholeTextWould) {
  std::vector<Request> requests;
  for (const int64_t length : {1, 11, 4, 7}) requests.push_back({testing::random_ids(length, length, 300), 8});
  const std::vector<Tokens> together = complete(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    Tokens text = requests[i].prompt;
    ASSERT_EQ(together[i].size(), 8);
    for (const int32_t token : together[i]) {
      ASSERT_EQ(complete({{text, 1}}).front(), Tokens{token}) << "request " << i;
      text.push_back(token);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Families, Generating,
                         ::testing::Values("mistral", "olmo3", "gpt2", "mixtral", "qwen3_5_text"));

using LearntPositions = Generating;

TEST_P(LearntPositions, EndATextAndRefuseALongerPrompt) {
  EXPECT_EQ(complete({{testing::random_ids(0, kPositions - 2, 300), 20}}).front().size(), 3);
  EXPECT_THAT([&] { complete({{testing::random_ids(0, kPositions + 1, 300), 1}}); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("positions for only 30")));
}

INSTANTIATE_TEST_SUITE_P(Families, LearntPositions, ::testing::Values("gpt2"));

}  // namespace
}  // namespace shardtune::generate
