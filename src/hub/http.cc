#include "hub/http.h"

#include <absl/strings/ascii.h>
#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <exception>
#include <set>

#include "base/environment.h"
#include "base/libraries.h"

namespace shardtune::hub {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kLargestHeldBody = size_t{64} << 20;
constexpr long kReceiveBufferBytes = 1L << 20;  // libcurl's 16 KiB costs too many system calls on a fast link.
constexpr long kSendBufferBytes = 1L << 19;
constexpr Seconds kLongestConnectTimeout{24 * 3600};  // libcurl takes milliseconds as an integer.

// What libcurl's callbacks share during one exchange.
struct Transfer {
  const Request& request;
  CURL* handle;
  Response response;
  Clock::time_point last_heard = Clock::now();
  int64_t sent = 0;
  std::exception_ptr failure;  // An exception must not unwind through libcurl.

  void take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      response = {};
      response.status = static_cast<int>(leading_number(line.substr(line.find(' ') + 1)).value_or(0));
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      response.headers[absl::AsciiStrToLower(line.substr(0, colon))] =
          absl::StripAsciiWhitespace(line.substr(colon + 1));
    }
  }

  void take_body(std::string_view bytes) {
    if (request.receive && response.ok()) return request.receive(response, bytes);
    if (response.body.size() > kLargestHeldBody) {
      throw RunError("{} sent an answer that does not end", origin_of(request.url));
    }
    response.body += bytes;
  }
};

template <void (Transfer::*Take)(std::string_view)>
size_t on_bytes(char* data, size_t /*item_size*/, size_t count, void* state) {
  Transfer& transfer = *static_cast<Transfer*>(state);
  try {
    (transfer.*Take)({data, count});
  } catch (...) {
    transfer.failure = std::current_exception();
    return CURL_WRITEFUNC_ERROR;
  }
  transfer.last_heard = Clock::now();
  return count;
}

size_t on_room_to_send(char* data, size_t /*item_size*/, size_t room, void* state) {
  Transfer& transfer = *static_cast<Transfer*>(state);
  const std::optional<Body>& body = transfer.request.body;
  if (!body) return 0;
  const size_t count = std::min<size_t>(room, body->size - transfer.sent);
  try {
    body->read(transfer.sent, std::as_writable_bytes(std::span(data, count)));
  } catch (...) {
    transfer.failure = std::current_exception();
    return CURL_READFUNC_ABORT;
  }
  transfer.sent += static_cast<int64_t>(count);
  transfer.last_heard = Clock::now();
  return count;
}

// libcurl starts again when it finds that the server has closed a kept connection.
int on_rewind(void* state, curl_off_t offset, int /*origin*/) {
  static_cast<Transfer*>(state)->sent = offset;
  return CURL_SEEKFUNC_OK;
}

void attach_body(const Body& body, Transfer& transfer) {
  CURL* curl = transfer.handle;
  curl_easy_setopt(curl, CURLOPT_UPLOAD, 1L);
  curl_easy_setopt(curl, CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(body.size));
  curl_easy_setopt(curl, CURLOPT_UPLOAD_BUFFERSIZE, kSendBufferBytes);
  curl_easy_setopt(curl, CURLOPT_READFUNCTION, &on_room_to_send);
  curl_easy_setopt(curl, CURLOPT_READDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_SEEKFUNCTION, &on_rewind);
  curl_easy_setopt(curl, CURLOPT_SEEKDATA, &transfer);
}

// Called about once a second while nothing arrives.
int abort_if_silent(void* state, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  const Transfer& transfer = *static_cast<Transfer*>(state);
  return Clock::now() - transfer.last_heard > transfer.request.silence_timeout ? 1 : 0;
}

// libcurl reads these itself, except for HTTP_PROXY in upper case, which Python's clients honour.
const char* proxy_variable(bool secure) {
  for (const char* name :
       {secure ? "https_proxy" : "http_proxy", secure ? "HTTPS_PROXY" : "HTTP_PROXY", "all_proxy", "ALL_PROXY"}) {
    if (environment_variable(name)) return name;
  }
  return nullptr;
}

// Each variable is some other tool's, and a user who adds a CA seldom sets all three. So all are trusted.
std::string named_certificates() {
  std::set<std::string> files;
  std::string certificates;
  for (const char* variable : {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}) {
    const auto file = environment_variable(variable);
    if (!file || !files.insert(*file).second) continue;
    std::error_code ignored;
    if (!fs::is_regular_file(*file, ignored)) {
      throw InputError("{} is {}, which is not a file; name a PEM file of CA certificates, or unset it", variable,
                       *file);
    }
    certificates += read_file(*file) + "\n";
  }
  return certificates;
}

NetworkError network_error(CURLcode code, const Transfer& transfer, const char* detail, const char* proxy) {
  std::string place = origin_of(transfer.request.url);
  long used_proxy = 0;
  curl_easy_getinfo(transfer.handle, CURLINFO_USED_PROXY, &used_proxy);
  if (proxy != nullptr && (used_proxy != 0 || code == CURLE_COULDNT_RESOLVE_PROXY)) {
    place += fmt::format(" (through the proxy in {})", proxy);
  }
  // libcurl quotes a malformed proxy address whole, password included.
  const bool quotable = *detail != '\0' && std::string_view(detail).find('@') == std::string_view::npos;
  const std::string_view cause = quotable ? detail : curl_easy_strerror(code);
  switch (code) {
    case CURLE_ABORTED_BY_CALLBACK:
      return {NetworkError::Cause::kTimeout,
              fmt::format("{} was silent for {:g}s", place, transfer.request.silence_timeout.count())};
    case CURLE_OPERATION_TIMEDOUT:
      return {NetworkError::Cause::kTimeout, fmt::format("{}: {}", place, cause)};
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return {NetworkError::Cause::kCertificate,
              fmt::format("{}: {} (SSL_CERT_FILE names the CA certificates to trust)", place, cause)};
    default:
      return {NetworkError::Cause::kBroken, fmt::format("{}: {}", place, cause)};
  }
}

}  // namespace

Body Body::of(std::string text) {
  const auto held = std::make_shared<const std::string>(std::move(text));
  return {std::ssize(*held), [held](int64_t offset, std::span<std::byte> bytes) {
            std::ranges::copy(std::as_bytes(std::span(*held)).subspan(offset, bytes.size()), bytes.begin());
          }};
}

Body Body::of(const File& file) {
  return {file.size(), [&file](int64_t offset, std::span<std::byte> bytes) { file.read_at(offset, bytes); }};
}

Body Body::part(int64_t offset, int64_t bytes) const {
  return {std::min(bytes, size - offset),
          [whole = read, offset](int64_t within, std::span<std::byte> out) { whole(offset + within, out); }};
}

std::string Body::text() const {
  std::string contents(size, '\0');
  read(0, std::as_writable_bytes(std::span(contents)));
  return contents;
}

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

Http::Http() : handle_(curl_easy_init(), curl_easy_cleanup) {
  if (!handle_) throw RunError("cannot start libcurl");
}

void Http::trust_certificates() {
  if (!certificates_) certificates_ = named_certificates();
  if (!certificates_->empty()) {
    curl_blob blob{certificates_->data(), certificates_->size(), CURL_BLOB_NOCOPY};
    curl_easy_setopt(handle_.get(), CURLOPT_CAINFO_BLOB, &blob);
    curl_easy_setopt(handle_.get(), CURLOPT_PROXY_CAINFO_BLOB, &blob);
  } else if (libraries::is_wheel()) {
    for (const CURLoption file : {CURLOPT_CAINFO, CURLOPT_PROXY_CAINFO})
      curl_easy_setopt(handle_.get(), file, libraries::wheel_certificates().c_str());
    // An organisation's own are in the system's folder, where pip finds them too.
    for (const CURLoption folder : {CURLOPT_CAPATH, CURLOPT_PROXY_CAPATH})
      curl_easy_setopt(handle_.get(), folder, "/etc/ssl/certs");
  }
  if (const auto folder = environment_variable("SSL_CERT_DIR")) {
    curl_easy_setopt(handle_.get(), CURLOPT_CAPATH, folder->c_str());
    curl_easy_setopt(handle_.get(), CURLOPT_PROXY_CAPATH, folder->c_str());
  }
}

Response Http::send(const Request& request) {
  CURL* curl = handle_.get();
  curl_easy_reset(curl);
  Transfer transfer{.request = request, .handle = curl};
  std::array<char, CURL_ERROR_SIZE> detail{};
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(nullptr, curl_slist_free_all);
  for (const std::string& header : request.headers) headers.reset(curl_slist_append(headers.release(), header.c_str()));
  // Waiting for "100 Continue" costs a second with servers that never send it.
  headers.reset(curl_slist_append(headers.release(), "Expect:"));

  const bool secure = origin_of(request.url).starts_with("https:");
  const char* proxy = proxy_variable(secure);
  const std::string proxy_url = proxy == nullptr ? "" : environment_variable(proxy).value_or("");
  if (secure || proxy_url.starts_with("https:")) trust_certificates();
  curl_easy_setopt(curl, CURLOPT_PROXY, proxy_url.c_str());
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);

  const Seconds connect_timeout = std::min(request.connect_timeout, kLongestConnectTimeout);
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request.method.c_str());
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.method == "HEAD" ? 1L : 0L);
  if (request.body) attach_body(*request.body, transfer);
  if (request.fresh_connection) curl_easy_setopt(curl, CURLOPT_FRESH_CONNECT, 1L);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "shardtune");
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, static_cast<long>(connect_timeout.count() * 1000));
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);  // Otherwise a timeout still waits for a stuck name look-up.
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kReceiveBufferBytes);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, &on_bytes<&Transfer::take_header>);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &on_bytes<&Transfer::take_body>);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, &abort_if_silent);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);

  const CURLcode code = curl_easy_perform(curl);
  // The handle outlives this call, and must not write to its locals when it closes connections.
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L);
  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (code != CURLE_OK) throw network_error(code, transfer, detail.data(), proxy);

  transfer.response.origin = origin_of(request.url);
  const char* redirect = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) transfer.response.redirect = redirect;
  return std::move(transfer.response);
}

std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_NO_DEFAULT_PORT);
    const std::unique_ptr<char, decltype(&curl_free)> owner(text, curl_free);
    return absl::AsciiStrToLower(text == nullptr ? "" : text);
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return "";
  const std::string port = part(CURLUPART_PORT);
  return fmt::format("{}://{}{}{}", scheme, part(CURLUPART_HOST), port.empty() ? "" : ":", port);
}

std::string percent_encode(std::string_view text, std::string_view keep) {
  const std::string plain = fmt::format("-._~{}", keep);
  std::string encoded;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool is_plain = (byte < 128 && std::isalnum(byte) != 0) || plain.find(c) != std::string::npos;
    encoded += is_plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

std::string percent_decode(std::string_view text) {
  int size = 0;
  const std::unique_ptr<char, decltype(&curl_free)> decoded(
      curl_easy_unescape(nullptr, std::string(text).c_str(), 0, &size), curl_free);
  return {decoded.get(), static_cast<size_t>(size)};
}

std::optional<int64_t> leading_number(std::string_view text) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || number < 0) return std::nullopt;
  return number;
}

}  // namespace shardtune::hub
