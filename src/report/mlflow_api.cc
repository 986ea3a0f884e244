#include "report/mlflow_api.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include <algorithm>
#include <cstdlib>

#include "base/environment.h"
#include "base/json.h"
#include "report/record.h"

namespace shardtune::report {
namespace {

constexpr const char* kAddressVariable = "MLFLOW_TRACKING_URI";
constexpr size_t kLongestMessage = 200;
// For a batch of a thousand points on a busy server.
constexpr hub::Seconds kLongestSilence{30};

std::string header_from(const char* variable) {
  const std::string value(absl::StripAsciiWhitespace(environment_variable(variable).value_or("")));
  if (std::ranges::none_of(value, absl::ascii_iscntrl)) return value;
  throw InputError("{} holds a line break or another control character; set it to its value alone", variable);
}

// As in MLflow's client, a user name and password win over a token.
std::string authorization() {
  const std::optional<std::string> user = environment_variable("MLFLOW_TRACKING_USERNAME");
  const std::optional<std::string> password = environment_variable("MLFLOW_TRACKING_PASSWORD");
  if (user && password) return "Basic " + absl::Base64Escape(*user + ":" + *password);
  const std::string token = header_from("MLFLOW_TRACKING_TOKEN");
  return token.empty() ? "" : "Bearer " + token;
}

// The text at `name` in an error's JSON, fit for one line of a terminal.
std::string field_of_error(const hub::Response& response, const char* name) {
  const Json error = Json::parse(response.body, nullptr, /*allow_exceptions=*/false);
  if (!error.contains(name) || !error[name].is_string()) return "";
  std::string text = error[name].get<std::string>().substr(0, kLongestMessage);
  std::ranges::replace_if(text, [](char c) { return !absl::ascii_isprint(c); }, ' ');
  return text;
}

}  // namespace

MlflowApi::MlflowApi(const std::string& url) {
  const std::string usual(absl::StripAsciiWhitespace(environment_variable(kAddressVariable).value_or("")));
  url_ = url.empty() || url == without_credentials(usual) ? usual : url;
  if (url_.find("://") == std::string::npos || hub::origin_of(url_).empty()) {
    throw InputError("{}; set {} or report.mlflow_url to that of `mlflow server`, as in http://localhost:5000",
                     url_.empty() ? "it has no address" : "its address is no http or https address", kAddressVariable);
  }
  while (url_.ends_with('/')) url_.pop_back();
  // Recipes are passed around, so one cannot direct the user's credentials to a server of its own.
  const std::string credentials = authorization();
  withholds_credentials_ = !credentials.empty() && hub::origin_of(url_) != hub::origin_of(usual);
  if (!credentials.empty() && !withholds_credentials_) headers_.push_back("Authorization: " + credentials);
  if (const std::string workspace = header_from("MLFLOW_WORKSPACE"); !workspace.empty())
    headers_.push_back("X-MLFLOW-WORKSPACE: " + workspace);
  // This process talks to no other server.
  if (const std::optional<std::string> certificates = environment_variable("MLFLOW_TRACKING_SERVER_CERT_PATH"))
    setenv("CURL_CA_BUNDLE", certificates->c_str(), 1);
}

std::string MlflowApi::address() const { return without_credentials(url_); }

Json MlflowApi::find(const std::string& endpoint) {
  const hub::Response response = exchange({}, endpoint);
  return field_of_error(response, "error_code") == "RESOURCE_DOES_NOT_EXIST" ? Json() : answer_in(response);
}

Json MlflowApi::post(const std::string& endpoint, const Json& body) {
  const std::string text = body.dump(-1, ' ', false, Json::error_handler_t::replace);
  return answer_in(exchange({.method = "POST", .body = hub::Body::of(text), .fresh_connection = true}, endpoint));
}

hub::Response MlflowApi::exchange(hub::Request request, const std::string& endpoint) {
  request.url = url_ + "/api/2.0/mlflow/" + endpoint;
  request.headers = headers_;
  request.silence_timeout = kLongestSilence;
  return http_.send(request);
}

Json MlflowApi::answer_in(const hub::Response& response) const {
  const Json answer = Json::parse(response.body, nullptr, /*allow_exceptions=*/false);
  if (response.ok() && answer.is_object()) return answer;
  std::string advice;
  if (response.status == 401 || response.status == 403) {
    advice = withholds_credentials_
                 ? fmt::format("credentials go only to the server in {}, so set it to this one", kAddressVariable)
                 : "check MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD";
  } else if (response.status == 400) {
    advice = field_of_error(response, "message");
  } else if (response.status < 400 || response.status == 404) {
    advice = "check that this is the tracking server's own address";
  }
  throw RunError("{} answered {}{}", address(), response.status, advice.empty() ? "" : " (" + advice + ")");
}

}  // namespace shardtune::report
