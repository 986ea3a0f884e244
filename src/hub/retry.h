#pragma once

#include "hub/http.h"

// When the Hub's protocol repeats a request, and after how long.
namespace shardtune::hub {

constexpr int kRetries = 5;

// Whether the same request may succeed later.
bool is_transient(int status);

// The pause before retry number `retry`, from 0: 1, 2, 4, 8, 8 seconds.
Seconds backoff(int retry);

// The same, unless `response` says when its rate limit ends.
Seconds backoff(int retry, const Response& response);

// Warns of `fault` and sleeps.
void pause_to_retry(std::string_view fault, Seconds pause);

}  // namespace shardtune::hub
