#include "serve/guard.h"

#include <absl/strings/ascii.h>
#include <arpa/inet.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>

#include "base/environment.h"
#include "base/error.h"
#include "crypto/sha256.h"
#include "serve/fields.h"

namespace shardtune::serve {
namespace {

std::string digest(std::string_view text) {
  crypto::Sha256 hash;
  hash.add(text);
  return hash.finish();
}

// The time that it takes tells nothing of the secret.
bool is_same_secret(std::string_view given, std::string_view secret) { return digest(given) == digest(secret); }

std::string random_token(const char* variable) {
  std::array<char, 32> bytes{};
  if (getrandom(bytes.data(), bytes.size(), 0) != std::ssize(bytes))
    throw RunError("cannot draw a token: {}; set {}", std::strerror(errno), variable);
  return digest({bytes.data(), bytes.size()}).substr(0, 32);
}

// Without its port and brackets. Empty if it is not a host.
std::string name_in(const std::string& authority) {
  std::optional<comm::Address> address = comm::Address::parse(authority);
  if (!address) address = comm::Address::parse(authority + ":80");
  return address ? absl::AsciiStrToLower(address->host) : "";
}

bool is_numeric(const std::string& name) {
  in6_addr address{};
  return inet_pton(AF_INET, name.c_str(), &address) == 1 || inet_pton(AF_INET6, name.c_str(), &address) == 1;
}

bool is_loopback(const std::string& name) {
  return name == "localhost" || name == "::1" || (name.starts_with("127.") && is_numeric(name));
}

std::string own_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return absl::AsciiStrToLower(name.data());
}

}  // namespace

Guard::Guard(GuardOptions options)
    : options_(std::move(options)),
      is_local_(is_loopback(absl::AsciiStrToLower(options_.bind.host))),
      bound_name_(absl::AsciiStrToLower(options_.bind.host)),
      token_(environment_variable(options_.token_variable).value_or("")) {
  for (const std::string& given : options_.host_names) {
    host_names_.push_back(name_in(given));
    origins_.insert(origins_.end(), {host_names_.back(), absl::AsciiStrToLower(given)});
    if (host_names_.back().empty())
      throw InputError("--allow-host is '{}', but must be a name such as {}.example.org", given, options_.what);
  }
  // Another name means a proxy, which brings other hosts to loopback.
  is_token_new_ = token_.empty() && (!is_local_ || !host_names_.empty());
  if (is_token_new_) token_ = random_token(options_.token_variable);
  unsetenv(options_.token_variable);
}

std::string Guard::url_to_open(const comm::Address& listening) const {
  return url_of(listening) + (is_token_new_ ? "/#token=" + token_ : "");
}

Response Guard::answer(const Request& request, const Handler& handler) const {
  Response response = answer_or_refusal(request, handler);
  response.headers.insert(
      response.headers.end(),
      {{"Content-Security-Policy",
        "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'self'; "
        "frame-ancestors 'none'"},
       {"X-Content-Type-Options", "nosniff"},
       {"Cross-Origin-Resource-Policy", "same-origin"},
       {"Referrer-Policy", "same-origin"},
       {"Cache-Control", "no-store"}});
  return response;
}

Response Guard::answer_or_refusal(const Request& request, const Handler& handler) const {
  try {
    check(request);
    return handler(request);
  } catch (const Refusal& refusal) {
    return Response::of(refusal);
  } catch (const InputError& error) {
    return Response::of(Refusal(Status::kBadInput, error.what(), "", ErrorCode::of(error)));
  } catch (const std::exception& error) {
    return Response::of(Refusal(Status::kFailure, error.what()));
  }
}

void Guard::check(const Request& request) const {
  if (token_.empty() && !request.is_from_owner) {
    throw Refusal(Status::kForbidden,
                  fmt::format("this {} answers only the user who started it; if that is you, and a proxy or a "
                              "virtual machine is in between, start it with {} set",
                              options_.what, options_.token_variable));
  }
  check_host(request);
  if (options_.has_page && !request.path.starts_with("/api/") && !request.path.starts_with("/v1/")) return;
  check_origin(request);
  if (token_.empty() || (options_.has_page && request.path == "/api/login") || has_token(request)) return;
  throw Refusal(
      Status::kNeedsToken,
      fmt::format("this {} needs its token; send it as the API key, or as Authorization: Bearer TOKEN", options_.what));
}

// A stranger's page can point its own name at this host, but cannot change the name that the browser then sends.
void Guard::check_host(const Request& request) const {
  const std::string name = name_in(request.header("host"));
  if (is_loopback(name) || std::ranges::count(host_names_, name) > 0) return;
  const bool names_this_host = !name.empty() && (is_numeric(name) || name == bound_name_ || name == own_name());
  if (!is_local_ && names_this_host) return;
  throw Refusal(Status::kForbidden,
                fmt::format("this {} does not answer to the host '{}'; to allow it, start it with --allow-host",
                            options_.what, request.header("host")));
}

void Guard::check_origin(const Request& request) const {
  const std::string origin = absl::AsciiStrToLower(request.header("origin"));
  const std::string site = request.header("sec-fetch-site");
  bool is_own = origin.empty();
  for (const std::string scheme : {"http://", "https://"}) {
    is_own |= origin == scheme + absl::AsciiStrToLower(request.header("host"));
    for (const std::string& name : origins_) is_own |= origin == scheme + name;
  }
  const bool is_cross_site = !site.empty() && site != "same-origin" && site != "none";
  if (is_own && !is_cross_site) return;
  throw Refusal(Status::kForbidden,
                fmt::format("this {} answers no other site's page, and the request comes from one", options_.what));
}

bool Guard::has_token(const Request& request) const {
  if (is_same_secret(request.header("authorization"), "Bearer " + token_)) return true;
  const std::string cookies = request.header("cookie");
  return std::ranges::any_of(std::views::split(cookies, ';'), [&](const auto& one) {
    return is_same_secret(absl::StripAsciiWhitespace(std::string_view(one.begin(), one.end())), cookie());
  });
}

// Cookies know no ports, so each studio on a host needs a name of its own.
std::string Guard::cookie() const {
  const std::string both = digest("cookie of " + token_);
  return fmt::format("shardtune_{}={}", both.substr(0, 8), both.substr(8));
}

Response Guard::log_in(const Request& request) const {
  const std::string given = text_field(request.json(), "token");
  Response response = Response::of(Json::object());
  if (token_.empty()) return response;
  if (!is_same_secret(absl::StripAsciiWhitespace(given), token_))
    throw Refusal(Status::kNeedsToken, "that is not this studio's token; it printed it when it started", "token");
  response.headers.emplace_back("Set-Cookie", cookie() + "; Path=/; HttpOnly; SameSite=Strict");
  return response;
}

}  // namespace shardtune::serve
