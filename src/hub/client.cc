#include "hub/client.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "base/untrusted_json.h"
#include "hub/names.h"
#include "hub/retry.h"

namespace shardtune::hub {
namespace {

constexpr int kMostRedirects = 20;
constexpr size_t kLongestQuote = 300;
constexpr int64_t kMostAnswerValues = 1'000'000;
// Short, so that a machine with no route to the Hub hears so soon, yet above the 5 s that a dead name server costs.
constexpr Seconds kFirstConnectTimeout{6};
// The Hub's storage refuses to send more than this in one answer, so a larger file is asked for in pieces.
constexpr int64_t kLargestWholeFile = 50'000'000'000;
constexpr int64_t kPieceBytes = int64_t{256} << 20;
constexpr const char* kUncompressed = "Accept-Encoding: identity";

std::string error_text(const Response& response) {
  const std::string header = response.header("x-error-message");
  return header.empty() ? text_field(json_body(response), "error") : header;
}

std::string bare_tag(std::string tag) {
  if (tag.starts_with("W/")) tag.erase(0, 2);
  std::erase(tag, '"');
  return tag;
}

// Where in the file a response's body starts. A 200 ignores the range that was asked for.
std::optional<int64_t> body_offset(const Response& response) {
  if (response.status != 206) return 0;
  const std::string range = response.header("content-range");  // "bytes 100-199/200"
  return leading_number(range.substr(range.find(' ') + 1));
}

// From a header such as `<https://host/a?cursor=2>; rel="next", <https://host/a>; rel="first"`. Empty on the last page.
std::string next_page(const Response& response) {
  const std::string links = response.header("link");
  for (size_t open = links.find('<'); open != std::string::npos;) {
    const size_t close = links.find('>', open);
    if (close == std::string::npos) break;
    const size_t following = links.find('<', close);
    std::string parameters = links.substr(close, following - close);
    std::erase_if(parameters, [](char c) { return c == '"' || c == ' '; });
    if (parameters.find(";rel=next") != std::string::npos) return links.substr(open + 1, close - open - 1);
    open = following;
  }
  return "";
}

}  // namespace

Json json_body(const Response& response) {
  const bool modest = is_modest_json(response.body, kMostAnswerValues);
  return Json::parse(modest ? std::string_view(response.body) : "", nullptr, /*allow_exceptions=*/false);
}

std::optional<bool> is_public_in(const Json& repository) {
  if (!repository.is_object() || !repository.value("private", Json()).is_boolean()) return std::nullopt;
  return repository["private"] == false;
}

std::string text_field(const Json& object, const char* key) {
  return object.is_object() && object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

Client::Client(Settings settings, bool has_answered)
    : settings_(std::move(settings)), origin_(origin_of(settings_.endpoint)), has_answered_(has_answered) {
  if (origin_.empty()) {
    throw InputError("HF_ENDPOINT is not an http or https address; write it as in https://huggingface.co, or unset it");
  }
}

std::string Client::api_url(const std::string& repo, std::string_view action, const std::string& revision) const {
  return fmt::format("{}/api/{}{}/{}/{}", settings_.endpoint, is_dataset(repo) ? "" : "models/", repo, action,
                     percent_encode(revision));
}

Revision Client::look_up(const std::string& repo, const std::string& revision, Patience patience) {
  const Request request{.url = api_url(repo, "revision", revision), .silence_timeout = settings_.metadata_timeout};
  const Json info = json_body(ask(request, {repo, "revision " + revision}, patience));
  Revision found{.commit = text_field(info, "sha"), .is_public = is_public_in(info)};
  // A sign-in page of a captive network ends here too.
  if (!is_safe_name(found.commit)) throw Unreachable("{} answered, but not with a commit as a Hub does", origin_);
  return found;
}

// The `siblings` that come with a revision may be only some of the files of a large repository.
std::set<std::string> Client::list(const std::string& repo, const std::string& commit, Patience patience) {
  std::set<std::string> files;
  Request request{.url = api_url(repo, "tree", commit) + "?recursive=true&expand=false",
                  .silence_timeout = settings_.metadata_timeout};
  for (std::set<std::string> pages; !request.url.empty();) {
    if (origin_of(request.url).empty() || !pages.insert(request.url).second)
      throw Unreachable("{} named no usable next page of the files of {}", origin_, repo);
    const Response response = ask(request, {repo, "revision " + commit}, patience);
    const Json page = json_body(response);
    if (!page.is_array()) throw Unreachable("{} answered, but not with a list of files as a Hub does", origin_);
    for (const Json& entry : page) {
      if (text_field(entry, "type") == "file") files.insert(text_field(entry, "path"));
    }
    request.url = next_page(response);
  }
  return files;
}

RemoteFile Client::describe(const std::string& repo, const std::string& commit, const std::string& path) {
  const Request request{
      .method = "HEAD",
      .url = fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repo, commit, percent_encode(path, "/")),
      .headers = {kUncompressed},
      .silence_timeout = settings_.metadata_timeout};
  const Response response = ask(request, {repo, "file " + path}, Patience::kRetry);
  const auto linked_or = [&](const char* linked, const char* plain) {
    return response.header(response.headers.contains(linked) ? linked : plain);
  };
  const std::string tag = bare_tag(linked_or("x-linked-etag", "etag"));
  const std::optional<int64_t> size = leading_number(linked_or("x-linked-size", "content-length"));
  if (!is_safe_name(tag) || !size) {
    throw RunError("{} gave no usable ETag and size for {} of {}; check that HF_ENDPOINT names a Hub or its mirror",
                   origin_, path, repo);
  }
  return {.repo = repo, .path = path, .url = request.url, .tag = tag, .size = *size};
}

void Client::read(const RemoteFile& file, int64_t offset, const Receiver& receive) {
  int64_t furthest = offset;
  for (int retry = 0; offset < file.size; ++retry) {
    // Each attempt starts at the Hub again, as the address that it redirects to expires.
    Request request{.url = file.url, .headers = {kUncompressed}, .silence_timeout = settings_.download_timeout};
    const bool is_piece = file.size > kLargestWholeFile;
    const int64_t end = is_piece ? offset + std::min(kPieceBytes, file.size - offset) : file.size;
    if (is_piece || offset > 0)
      request.headers.push_back(fmt::format("Range: bytes={}-{}", offset, is_piece ? std::to_string(end - 1) : ""));
    bool started = false;
    request.receive = [&](const Response& response, std::string_view bytes) {
      if (!std::exchange(started, true)) {
        const std::optional<int64_t> start = body_offset(response);
        if (start != 0 && start != offset) throw RunError("{} sent the wrong part of {}", origin_, file.path);
        if (start == 0) offset = 0;
      }
      if (std::ssize(bytes) > file.size - offset) {
        throw RunError("{} sent more of {} than the {} bytes that it announced", origin_, file.path, file.size);
      }
      receive(offset, bytes);
      offset += std::ssize(bytes);
    };

    Response response;
    std::string fault = fmt::format("{} stopped sending {} before its end", origin_, file.path);
    try {
      response = send_following_redirects(request);
      if (response.status == 416 && offset > 0) {
        offset = 0;
        continue;
      }
      if (!response.ok() && !is_transient(response.status)) fail(response, {file.repo, "file " + file.path});
      if (!response.ok()) fault = describe_status(response);
    } catch (const NetworkError& error) {
      fault = printable(error.what());
      if (error.cause() == NetworkError::Cause::kCertificate) throw Unreachable("{}", fault);
    }
    if (offset == file.size) return;
    if (offset >= end && offset > furthest) {
      furthest = offset;
      retry = -1;
      continue;
    }
    // Only new ground counts, or a server that cannot resume and always breaks would be tried without end.
    if (offset > furthest) retry = 0;
    furthest = std::max(furthest, offset);
    if (retry >= kRetries) throw Unreachable("{}", fault);
    pause_to_retry(fault, backoff(retry, response));
  }
}

Response Client::send_once(Request request) {
  if (!settings_.token.empty() && !request.anonymous && origin_of(request.url) == origin_) {
    request.headers.push_back("Authorization: Bearer " + settings_.token);
  }
  request.connect_timeout = has_answered_ ? request.silence_timeout : kFirstConnectTimeout;
  Response response = http_.send(request);
  has_answered_ = true;
  return response;
}

Response Client::send_following_redirects(Request request) {
  std::string linked_tag;
  for (int hop = 0; hop <= kMostRedirects; ++hop) {
    Response response = send_once(request);
    // The Hub's tag outranks the ETag of the storage that it points to.
    if (!linked_tag.empty()) response.headers["x-linked-etag"] = linked_tag;
    linked_tag = response.header("x-linked-etag");
    const bool described = request.method == "HEAD" && response.headers.contains("x-linked-size");
    if (response.redirect.empty() || described) return response;
    if (origin_of(response.redirect).empty()) {
      throw RunError("{} redirected to an address that is neither http nor https", origin_of(request.url));
    }
    request.url = response.redirect;
  }
  throw RunError("{} redirected more than {} times; check HF_ENDPOINT and the proxy", origin_, kMostRedirects);
}

Response Client::ask(const Request& request, const Subject& subject, Patience patience) {
  Response response = exchange(request, patience);
  if (!response.ok() && response.redirect.empty()) fail(response, subject);
  return response;
}

Response Client::exchange(const Request& request, Patience patience) {
  const int retries = patience == Patience::kRetry ? kRetries : 0;
  for (int retry = 0;; ++retry) {
    try {
      Response response = send_following_redirects(request);
      if (!is_transient(response.status) || retry >= retries) return response;
      pause_to_retry(describe_status(response), backoff(retry, response));
    } catch (const NetworkError& error) {
      // A Hub that has never answered is more likely out of reach than flaky: it gets one quick retry at most.
      const bool hopeless = error.cause() == NetworkError::Cause::kCertificate ||
                            (!has_answered_ && (retry > 0 || error.cause() == NetworkError::Cause::kTimeout));
      if (hopeless || retry >= retries) throw Unreachable("{}", printable(error.what()));
      pause_to_retry(printable(error.what()), backoff(retry));
    }
  }
}

void Client::fail(const Response& response, const Subject& subject) const {
  const auto& [repo, item] = subject;
  const std::string code = response.header("x-error-code");
  const std::string token_advice = settings_.token.empty()
                                       ? "set HF_TOKEN to a token that may read it"
                                       : fmt::format("check that the token in {} may read it", settings_.token_source);
  if (code == "GatedRepo") {
    const std::string cause = fmt::format("{} is gated; accept its terms at {}/{}", repo, origin_, repo);
    throw Denied(token_code(settings_.token, cause), "{} and {}", cause, token_advice);
  }
  if (code == "RevisionNotFound" || code == "EntryNotFound") {
    throw InputError("{} has no {} on {}; check the name", repo, item, origin_);
  }
  if (response.status == 401 && !settings_.token.empty() && code != "RepoNotFound") {
    const std::string rejected = fmt::format("was rejected for {}: {}", repo, describe_status(response));
    throw Denied(token_code(settings_.token, "the token " + rejected),
                 "the token in {} {}; replace it with a valid one", settings_.token_source, rejected);
  }
  if (response.status == 401 || response.status == 404) {
    const std::string unknown =
        fmt::format("{} is neither a {} on {}", is_dataset(repo) ? repo.substr(kDatasetPrefix.size()) : repo,
                    is_dataset(repo) ? "file here nor a data set" : "folder here nor a model", origin_);
    throw UnknownRepo(token_code(settings_.token, unknown + "; it may be misspelt, or private"),
                      "{}; check its spelling, or if it is private, {}", unknown, token_advice);
  }
  if (response.status == 403) {
    const std::string cause = fmt::format("access to {} was refused: {}", repo, describe_status(response));
    throw Denied(token_code(settings_.token, cause), "{}; {}", cause, token_advice);
  }
  if (is_transient(response.status) || response.status == 407 || response.status >= 500) {
    throw Unreachable("{}", describe_status(response));
  }
  throw RunError("cannot get {} of {}: {}", item, repo, describe_status(response));
}

std::string Client::describe_status(const Response& response) const {
  const std::string text = printable(error_text(response));
  return fmt::format("{} answered HTTP {}{}", printable(response.origin), response.status,
                     text.empty() ? "" : " (" + text + ")");
}

std::string Client::printable(std::string text) const {
  const std::string& token = settings_.token;
  constexpr std::string_view kMask = "***";
  for (size_t at = text.find(token); !token.empty() && at != std::string::npos;
       at = text.find(token, at + kMask.size())) {
    text.replace(at, token.size(), kMask);
  }
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c > '~'; }, ' ');
  return text.substr(0, kLongestQuote);
}

}  // namespace shardtune::hub
