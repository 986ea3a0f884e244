#include "hub/web_address.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/error.h"

namespace shardtune::hub {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::string model_at(const std::string& address, const std::string& revision = "main") {
  const ModelName model = without_web_address(address, revision);
  return model.name + "@" + model.revision;
}

TEST(WebAddress, NamesAModelHoweverItIsCopied) {
  for (const char* address :
       {"a/b", "https://huggingface.co/a/b", "HTTP://www.HuggingFace.co/a/b/", "huggingface.co/a/b?library=peft",
        "hf.co/a/b#usage", "hf.co/a/b.git", "hf.co/a/b/tree/main", "hf.co/a/b/discussions", "hf://a/b",
        "hf.co/a/b/resolve/main/model.safetensors?download=true"}) {
    EXPECT_EQ(model_at(address), "a/b@main") << address;
  }
  EXPECT_EQ(model_at("hf.co/gpt2/tree/v2"), "gpt2@v2");
  EXPECT_EQ(model_at("hf.co/a/b/blob/v2/config.json"), "a/b@v2");
  EXPECT_EQ(model_at("hf.co/a/b/tree/refs%2Fpr%2F3"), "a/b@refs/pr/3");
  EXPECT_EQ(model_at("hf.co/a/b/tree/refs/pr/3"), "a/b@refs/pr/3");
  EXPECT_EQ(model_at("hf.co/a/b/tree/main", "v2"), "a/b@v2");
  EXPECT_EQ(model_at("hf.company/b"), "hf.company/b@main");
}

TEST(WebAddress, OfSomethingElseIsRefused) {
  for (const auto& wrong : {std::pair{"hf.co/datasets/a/b", "write data.train=a/b"},
                            {"hf.co/spaces/a/b", "is a Space"},
                            {"https://huggingface.co", "not a model's page"},
                            {"hf.co/collections/a/b", "not a model's page"},
                            {"hf.co/a/b/discussions/3", "not a model's page"},
                            {"hf.co/a/b/tree/main/checkpoint-500", "in a folder of a/b"},
                            {"hf.co/a/b/tree/v1", "of the revision v1, but v2"},
                            {"https://example.com/a/b?key=secret", "https://example.com/a/b is not on the Hub"}}) {
    EXPECT_THAT([&] { model_at(wrong.first, "v2"); }, ThrowsMessage<InputError>(HasSubstr(wrong.second)));
  }
}

TEST(WebAddress, NamesADataSet) {
  EXPECT_EQ(data_set_at("a/b"), std::nullopt);
  EXPECT_EQ(data_set_at("https://huggingface.co/datasets/a/b/"), "hf://datasets/a/b");
  EXPECT_EQ(data_set_at("hf.co/datasets/a/b/tree/refs%2Fpr%2F3/en"), "hf://datasets/a/b@refs%2Fpr%2F3/en");
  EXPECT_THAT([] { data_set_at("hf.co/datasets/a/b/viewer/main/test"); },
              ThrowsMessage<InputError>(HasSubstr("data.subset=main data.split=test")));
  EXPECT_THAT([] { data_set_at("hf.co/a/b"); }, ThrowsMessage<InputError>(HasSubstr("not a data set's page")));
}

}  // namespace
}  // namespace shardtune::hub
