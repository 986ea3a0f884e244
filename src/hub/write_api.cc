#include "hub/write_api.h"

#include <utility>

#include "base/json.h"
#include "hub/retry.h"

namespace shardtune::hub {
namespace {

[[noreturn]] void give_up(std::string_view action, std::string_view fault) {
  throw Unreachable("cannot {}: {}; run the same command again, which skips the files that have arrived", action,
                    fault);
}

}  // namespace

Request post(std::string url, const char* content_type, std::string body) {
  Request request{.method = "POST",
                  .url = std::move(url),
                  .headers = {fmt::format("Content-Type: {}", content_type)},
                  .body = Body::of(std::move(body)),
                  .silence_timeout = kUploadSilence};
  if (std::string_view(content_type) == kLfsType) request.headers.push_back(fmt::format("Accept: {}", kLfsType));
  return request;
}

void require_success(const Client& client, const Response& response, std::string_view action) {
  if (response.ok()) return;
  const Settings& settings = client.settings();
  const std::string status = client.describe_status(response);
  if (response.status == 401 || response.status == 403) {
    const std::string cause = fmt::format("cannot {}: {}", action, status);
    throw CodedError(ErrorCode{"hub_token_cannot_write", cause}, "{}; {}", cause,
                     settings.token.empty() ? "set HF_TOKEN to a token with write access"
                                            : fmt::format("check that the token in {} is valid and may write there",
                                                          settings.token_source));
  }
  if (is_transient(response.status) || response.status >= 500) give_up(action, status);
  throw InputError("cannot {}: {}; correct that, and run the same command again", action, status);
}

Response persist(Client& client, const Request& request, std::string_view action) {
  try {
    return client.exchange(request, Client::Patience::kRetry);
  } catch (const Unreachable& error) {
    give_up(action, error.what());
  }
}

Json call(Client& client, const Request& request, std::string_view action) {
  const Response response = persist(client, request, action);
  require_success(client, response, action);
  return json_body(response);
}

Attempt Attempt::of(Client& client, Request request) {
  request.fresh_connection = true;
  Attempt attempt;
  try {
    attempt.response = client.exchange(request, Client::Patience::kOneTry);
    if (is_transient(attempt.response.status)) attempt.fault = client.describe_status(attempt.response);
  } catch (const Unreachable& error) {
    attempt.fault = error.what();
  }
  return attempt;
}

void Attempt::pause_or_give_up(int retry, std::string_view action) const {
  if (retry >= kRetries) give_up(action, fault);
  pause_to_retry(fault, backoff(retry, response));
}

}  // namespace shardtune::hub
