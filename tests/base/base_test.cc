#include <set>
#include <vector>

#include "base/json.h"
#include "base/quantity.h"
#include "base/random.h"
#include "base/spelling.h"
#include "base/untrusted_json.h"
#include "support/support.h"

namespace shardtune::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

TEST(Quantity, ReadsAsPeopleWriteIt) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(269'060'552), "256.6 MiB");
  EXPECT_EQ(format_count(134'515'008), "134,515,008");
  EXPECT_EQ(format_duration(59.6), "1m00s");
  EXPECT_EQ(format_duration(7830), "2h10m");
  EXPECT_EQ(counted(1, "row"), "1 row");
}

TEST(UntrustedJson, CountsValuesAndDepthButNotWhatTextsHold) {
  EXPECT_EQ(check_json(R"({"a": [1, 2.5], "b": "[[,,\"[["})", 4), JsonCheck::kSound);
  EXPECT_EQ(check_json(R"({"a": [1, 2.5], "b": null})", 3), JsonCheck::kTooLarge);
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_EQ(check_json(nested(64), 1000), JsonCheck::kSound);
  EXPECT_EQ(check_json(nested(65), 1000), JsonCheck::kTooLarge);
  EXPECT_EQ(check_json(std::string(1'000'000, '['), 1'000'000), JsonCheck::kTooLarge);
}

TEST(UntrustedJson, LeavesAFaultToTheParser) {
  for (const char* text : {"", "[1,", "{} {}", "[1e999]"})
    EXPECT_EQ(check_json(text, 10), JsonCheck::kMalformed) << text;
  EXPECT_THAT(input_error_of([] { parse_settings("{\n\"a\": }", "config.json"); }),
              AllOf(HasSubstr("config.json"), HasSubstr("line 2")));
}

TEST(UntrustedJson, TagsPythonsNumbersThatAreNotFinite) {
  const ScratchFolder folder;
  const std::string text = R"({"a": [0.0, Infinity,-Infinity], "NaN": NaN, "b\\": "\" Infinity"})";
  const Json tagged = Json::parse(R"({"a": [0.0, {"__float__": "Infinity"}, {"__float__": "-Infinity"}],
                                      "NaN": {"__float__": "NaN"}, "b\\": "\" Infinity"})");
  folder.write("config.json", text);
  EXPECT_EQ(read_settings(folder.path() / "config.json"), tagged);
  EXPECT_EQ(read_json_object(folder.path() / "config.json"), tagged);
  EXPECT_EQ(check_json(text, 1000), JsonCheck::kMalformed);
  for (const char* broken : {R"({"a": Infinityx})", R"({"a": -NaN})", R"({NaN: 1})", R"({"a": "\)"})
    EXPECT_THAT(input_error_of([&] { parse_settings(broken, "config.json"); }), HasSubstr("parse error")) << broken;
}

TEST(Spelling, CountsASwapAsOneEdit) {
  const std::vector<std::string> modules = {"q_proj", "v_proj", "up_proj"};
  EXPECT_EQ(nearest_word("v_porj", modules), "v_proj");
}

TEST(Spelling, QuotesOnlyWhatAShellWouldChange) {
  EXPECT_EQ(shell_quote("runs/a-b"), "runs/a-b");
  EXPECT_EQ(shell_quote("it's here"), R"('it'\''s here')");
}

TEST(RandomStream, IsUniformAndDependsOnEveryCoordinate) {
  const RandomStream root(0);
  const std::set<uint64_t> values = {root.bits(0), root.bits(1), root.at(1).bits(0), root.at("a").bits(0),
                                     RandomStream(1).bits(0)};
  EXPECT_EQ(values.size(), 5U);
  double sum = 0;
  for (int i = 0; i < 10'000; ++i) sum += root.uniform(i);
  EXPECT_NEAR(sum / 10'000, 0.5, 0.01);
}

TEST(File, AnAtomicWriteReplacesTheFileAndLeavesNothingElse) {
  const ScratchFolder folder;
  const fs::path path = folder.write("a.txt", "old");
  write_file_atomically(path, "new");
  EXPECT_EQ(read_file(path), "new");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(File, ErrorsNameThePathAndTheCause) {
  const ScratchFolder folder;
  EXPECT_THAT(input_error_of([&] { read_file(folder.path() / "gone"); }),
              AllOf(HasSubstr("gone"), HasSubstr("No such file")));
  EXPECT_THAT(input_error_of([&] { read_file(folder.path()); }), HasSubstr("is a folder"));
  EXPECT_THAT(input_error_of([&] { read_json_object(folder.write("c.json", "{\n\"a\": }")); }),
              AllOf(HasSubstr("c.json"), HasSubstr("line 2")));
}

}  // namespace
}  // namespace shardtune::testing
