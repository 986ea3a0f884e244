#include "hub/retry.h"

#include <algorithm>
#include <thread>

#include "base/log.h"
#include "base/quantity.h"

namespace shardtune::hub {
namespace {

constexpr int64_t kLongestPauseSeconds = 600;  // Twice the window of the Hub's quotas.

// The value of `key` in a header such as `"api";r=0;t=55`.
std::optional<int64_t> parameter(std::string header, std::string_view key) {
  std::erase(header, ' ');
  const std::string prefix = fmt::format(";{}=", key);
  const size_t start = header.find(prefix);
  return start == std::string::npos ? std::nullopt : leading_number(header.substr(start + prefix.size()));
}

}  // namespace

bool is_transient(int status) {
  return status == 408 || status == 429 || status == 500 || status == 502 || status == 503 || status == 504;
}

Seconds backoff(int retry) { return Seconds(1 << std::min(retry, 3)); }

Seconds backoff(int retry, const Response& response) {
  const std::string limit = response.header("ratelimit");
  std::optional<int64_t> asked = parameter(limit, "r") == 0 ? parameter(limit, "t") : std::nullopt;
  if (!asked) asked = leading_number(response.header("retry-after"));
  return asked ? Seconds(std::min(*asked, kLongestPauseSeconds) + 1) : backoff(retry);
}

void pause_to_retry(std::string_view fault, Seconds pause) {
  log::warn("{}; trying again in {}", fault, format_duration(pause.count()));
  std::this_thread::sleep_for(pause);
}

}  // namespace shardtune::hub
