#include "serve/http.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <exception>

#include "base/json.h"
#include "base/quantity.h"
#include "base/untrusted_json.h"

namespace shardtune::serve {
namespace {

constexpr int64_t kMostJsonBytes = 4 << 20;
constexpr int64_t kMostJsonValues = 20'000;

std::optional<int64_t> whole_number(const std::string& text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

const char* openai_type(Status status) {
  if (status == Status::kNeedsToken) return "authentication_error";
  return status == Status::kFailure ? "server_error" : "invalid_request_error";
}

}  // namespace

std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

bool is_every_address(const comm::Address& address) { return address.host == "0.0.0.0" || address.host == "::"; }

std::string url_of(comm::Address address) {
  if (is_every_address(address)) address.host = "localhost";
  return address.url();
}

std::string Request::header(const std::string& lower_case_name) const {
  const auto found = headers.find(lower_case_name);
  return found == headers.end() ? "" : found->second;
}

std::optional<int64_t> Request::number(const std::string& parameter, int64_t lowest, int64_t highest) const {
  const auto found = query.find(parameter);
  if (found == query.end()) return std::nullopt;
  const std::optional<int64_t> value = whole_number(found->second);
  if (value && *value >= lowest && *value <= highest) return value;
  throw Refusal(
      Status::kBadInput,
      fmt::format("{} is '{}', but must be a whole number from {} to {}", parameter, found->second, lowest, highest),
      parameter);
}

void Request::read_body(int64_t most_bytes, std::string_view advice,
                        const std::function<void(std::string_view)>& take) const {
  const auto refuse_over = [&](int64_t bytes) {
    if (bytes <= most_bytes) return;
    throw Refusal(Status::kTooLarge, fmt::format("this is over the limit of {}; {}", format_bytes(most_bytes), advice));
  };
  refuse_over(whole_number(header("content-length")).value_or(0));
  if (header("content-type").starts_with("multipart/"))
    throw Refusal(Status::kBadInput, "the body is a form; send the bytes themselves, as `curl -T FILE` does");
  int64_t bytes = 0;
  std::exception_ptr failure;
  // A browser shows the answer only once it has sent everything, so the rest is read and dropped.
  const bool is_whole = receive([&](std::string_view piece) {
    bytes += std::ssize(piece);
    try {
      if (!failure && bytes <= most_bytes) take(piece);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    return true;
  });
  if (failure) std::rethrow_exception(failure);
  refuse_over(bytes);
  if (!is_whole) throw Refusal(Status::kBadInput, "the body broke off; send it again");
}

Json Request::json() const {
  std::string text;
  read_body(kMostJsonBytes, "send less", [&](std::string_view piece) { text += piece; });
  if (text.empty()) return Json::object();
  if (!is_modest_json(text, kMostJsonValues))
    throw Refusal(Status::kTooLarge, "the body has too many values, or nests them too deeply; send less");
  try {
    if (Json value = Json::parse(text); value.is_object()) return value;
  } catch (const Json::exception& error) {
    throw Refusal(Status::kBadInput, "the body is not JSON: " + json_error_text(error));
  }
  throw Refusal(Status::kBadInput, "the body must be a JSON object");
}

Response Response::of(const Json& value) { return {.body = to_text(value)}; }

Response Response::of(const Refusal& refusal) {
  Json error = {{"message", refusal.what()},
                {"type", openai_type(refusal.status())},
                {"param", refusal.field().empty() ? Json() : Json(refusal.field())},
                {"code", nullptr}};
  if (const ErrorCode& code = refusal.code(); !code.name.empty())
    error.update({{"code", code.name}, {"cause", code.cause}});
  return {.status = refusal.status(), .body = to_text({{"error", error}})};
}

std::string plain_file_name(std::string_view name) {
  std::string plain(name);
  std::ranges::replace_if(plain, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.' && c != '_'; }, '-');
  return plain;
}

Response Response::saved_as(std::string_view name) && {
  headers.emplace_back("Content-Disposition", fmt::format("attachment; filename=\"{}\"", plain_file_name(name)));
  return std::move(*this);
}

}  // namespace shardtune::serve
