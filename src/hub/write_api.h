#pragma once

#include <string>
#include <string_view>

#include "hub/client.h"

// What the requests of an upload have in common.
namespace shardtune::hub {

// Storage and commits may think for minutes before they answer.
inline constexpr Seconds kUploadSilence{300};

inline constexpr const char* kJsonType = "application/json";
inline constexpr const char* kLfsType = "application/vnd.git-lfs+json";

Request post(std::string url, const char* content_type, std::string body);

// Throws unless `response` is a success: InputError for the token, its rights or a request that the Hub refuses, and
// otherwise Unreachable or RunError. `action` completes "cannot ...".
void require_success(const Client& client, const Response& response, std::string_view action);

// Both send `request` with every retry. The first returns the last answer, and the second a successful one's body.
Response persist(Client& client, const Request& request, std::string_view action);
Json call(Client& client, const Request& request, std::string_view action);

// One try of something that must not be done twice, so that its caller can look before it repeats it.
struct Attempt {
  static Attempt of(Client& client, Request request);

  // Waits as the protocol says, or throws Unreachable if `retry` was the last.
  void pause_or_give_up(int retry, std::string_view action) const;

  Response response;
  std::string fault;  // Empty unless it failed in a way that may pass.
};

}  // namespace shardtune::hub
