#pragma once

#include <string>
#include <utility>

#include "base/coded_error.h"

namespace shardtune::hub {

// The Hub gave no usable answer: no network, a failed certificate check, or errors that outlasted the retries.
class Unreachable : public RunError {
 public:
  using RunError::RunError;
};

// Something is needed that the cache lacks, and requests are forbidden.
class NotCached : public InputError {
 public:
  using InputError::InputError;
};

// The Hub rejects the token, or keeps the repository from this user.
class Denied : public CodedError {
 public:
  using CodedError::CodedError;
};

// The Hub has no such repository, or hides it from this user.
class UnknownRepo : public Denied {
 public:
  using Denied::Denied;
};

// For a refusal that a token, or another than this one, may mend.
inline ErrorCode token_code(const std::string& token, std::string cause) {
  return {token.empty() ? "hub_token_missing" : "hub_token_refused", std::move(cause)};
}

}  // namespace shardtune::hub
