#pragma once

#include <string>
#include <vector>

#include "serve/http.h"

namespace shardtune::serve {

constexpr const char* kStudioTokenVariable = "SHARDTUNE_STUDIO_TOKEN";
constexpr const char* kServeTokenVariable = "SHARDTUNE_SERVE_TOKEN";

struct GuardOptions {
  std::string what;  // For messages, as in "this studio".
  comm::Address bind;
  std::vector<std::string> host_names;  // By which clients may call it, beside the usual ones.
  const char* token_variable = nullptr;
  bool has_page = false;  // Its files and its /api/login then need no token.
};

// Decides who is answered. A model gives away what it has learnt, and the studio starts processes and reads files, so
// other users, any web page that the user has open, and any host that can reach the port must be kept out.
class Guard {
 public:
  explicit Guard(GuardOptions options);

  bool needs_token() const { return !token_.empty(); }

  // With the token, if the guard made one up.
  std::string url_to_open(const comm::Address& listening) const;

  // The handler's response if the request may have one, or else a refusal, with headers that keep other pages from
  // using either. Does not throw.
  Response answer(const Request& request, const Handler& handler) const;

  Response log_in(const Request& request) const;

 private:
  Response answer_or_refusal(const Request& request, const Handler& handler) const;
  void check(const Request& request) const;
  void check_host(const Request& request) const;
  void check_origin(const Request& request) const;
  bool has_token(const Request& request) const;
  std::string cookie() const;

  GuardOptions options_;
  bool is_local_;
  std::string bound_name_;
  std::vector<std::string> host_names_;
  std::vector<std::string> origins_;  // Those names, with and without a port that was given.
  std::string token_;
  bool is_token_new_ = false;
};

}  // namespace shardtune::serve
