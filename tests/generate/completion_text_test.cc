#include "generate/completion_text.h"

#include "support/support.h"

namespace shardtune::generate {
namespace {

TEST(ConfiguredStopTokens, ComeFromTheTextModelWhereAWrapperNamesNone) {
  const testing::ScratchFolder folder;
  folder.write("config.json", R"({"eos_token_id": null, "text_config": {"eos_token_id": [1, 106]}})");
  EXPECT_EQ(configured_stop_tokens(folder.path()), (std::vector{1, 106}));
  folder.write("config.json", R"({"eos_token_id": 2, "text_config": {"eos_token_id": 1}})");
  EXPECT_EQ(configured_stop_tokens(folder.path()), std::vector{2});
  folder.write("generation_config.json", R"({"eos_token_id": 3})");
  EXPECT_EQ(configured_stop_tokens(folder.path()), std::vector{3});
}

}  // namespace
}  // namespace shardtune::generate
