#pragma once

#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "hub/http.h"

namespace shardtune::report {

// Requests to a tracking server, with the address and the credentials that MLflow's own client would use.
class MlflowApi {
 public:
  // `url` is the recipe's, or empty. Throws InputError if there is no address.
  explicit MlflowApi(const std::string& url);

  // `endpoint` is as in runs/get?run_id=1. Both throw RunError for a failure, but `find` returns null for what does not
  // exist.
  Json find(const std::string& endpoint);
  Json post(const std::string& endpoint, const Json& body);

  std::string address() const;  // Without a password.

 private:
  hub::Response exchange(hub::Request request, const std::string& endpoint);
  Json answer_in(const hub::Response& response) const;

  std::string url_;
  bool withholds_credentials_ = false;
  std::vector<std::string> headers_ = {"Content-Type: application/json"};
  hub::Http http_;
};

}  // namespace shardtune::report
