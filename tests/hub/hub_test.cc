#include "hub/http.h"
#include "hub/names.h"
#include "hub/retry.h"
#include "support/support.h"

namespace shardtune::hub {
namespace {

TEST(Names, TellsHubIdsFromPaths) {
  for (const char* id : {"gpt2", "meta-llama/Llama-3.2-1B", "a_b/_c"}) EXPECT_TRUE(is_repo_id(id)) << id;
  for (const char* path :
       {"", "./x", "../x", "/x", "x/", "a/b/c", "~/x", "a b", "a--b", "a..b", "a/b.git", "-a", "é"}) {
    EXPECT_FALSE(is_repo_id(path)) << path;
  }
  EXPECT_TRUE(is_repo_id("owner/" + std::string(96, 'n')));
  EXPECT_FALSE(is_repo_id("owner/" + std::string(97, 'n')));
}

TEST(Names, KeepsPathsInsideTheirFolder) {
  for (const char* path : {"config.json", "refs/pr/1", "a b/..c"}) EXPECT_TRUE(is_safe_path(path)) << path;
  for (const char* path : {"", ".", "..", "/a", "a/", "a//b", "a/../b", "../a", "a\\b", "a\nb"}) {
    EXPECT_FALSE(is_safe_path(path)) << path;
  }
  for (const char* name : {"", ".", "..", "a/b", ".hidden"}) EXPECT_FALSE(is_safe_name(name)) << name;
}

TEST(Addresses, AnOriginIsSchemeHostAndPort) {
  EXPECT_EQ(origin_of("HTTPS://user:secret@Hub.Example:443/a?signature=1"), "https://hub.example");
  EXPECT_EQ(origin_of("http://hub.example:443/"), "http://hub.example:443");
  EXPECT_EQ(origin_of("https://hub.example@other.example/"), "https://other.example");
  EXPECT_EQ(origin_of("hub.example"), "");
  EXPECT_EQ(origin_of("ftp://hub.example/"), "");
}

TEST(Addresses, EscapesRevisionsAndFileNames) {
  EXPECT_EQ(percent_encode("refs/pr/1"), "refs%2Fpr%2F1");
  EXPECT_EQ(percent_encode("a b/é#.json", "/"), "a%20b/%C3%A9%23.json");
}

TEST(Retry, BacksOffAsTheProtocolSays) {
  std::vector<double> pauses;
  pauses.reserve(kRetries);
  for (int retry = 0; retry < kRetries; ++retry) pauses.push_back(backoff(retry, {.status = 503}).count());
  EXPECT_THAT(pauses, ::testing::ElementsAre(1, 2, 4, 8, 8));
  for (const int status : {408, 429, 500, 502, 503, 504}) EXPECT_TRUE(is_transient(status));
  for (const int status : {400, 401, 403, 404, 416, 501}) EXPECT_FALSE(is_transient(status));
}

TEST(Retry, WaitsOutARateLimit) {
  const auto pause = [](const char* limit, const char* retry_after) {
    return backoff(0, {.status = 429, .headers = {{"ratelimit", limit}, {"retry-after", retry_after}}}).count();
  };
  EXPECT_EQ(pause(R"("api";r=0;t=55)", "7"), 56);
  EXPECT_EQ(pause(R"("api";r=3;t=55)", "7"), 8);
  EXPECT_EQ(pause("", "Wed, 21 Oct 2026 07:28:00 GMT"), 1);
  EXPECT_EQ(pause("", "9223372036854775807"), 601);
}

}  // namespace
}  // namespace shardtune::hub
