#include "hub/lfs.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <mutex>

#include "base/json.h"
#include "base/progress.h"
#include "base/quantity.h"
#include "hub/retry.h"
#include "hub/write_api.h"

namespace shardtune::hub {
namespace {

// Where the Hub wants a file. Its addresses are signed and expire, so they are asked for just before their use.
struct Destination {
  std::string url;  // Of the whole file, or of the call that joins its parts. Empty if the file is stored.
  std::string verify_url;
  int64_t part_bytes = 0;
  std::vector<std::string> part_urls;
};

const Json& member(const Json& object, const char* key) {
  static const Json kAbsent;
  return object.is_object() && object.contains(key) ? object[key] : kAbsent;
}

bool has_expired(const Response& response) { return response.status == 403 || response.status == 404; }

class Sender {
 public:
  Sender(Client& client, const std::string& repo, const LargeFile& file, int connections)
      : client_(client), repo_(repo), file_(file), connections_(connections), action_("upload " + file.path) {}

  bool send() {
    Destination destination = ask_destination();
    if (destination.url.empty()) return false;
    std::string verify_url;
    for (int retry = 0; !destination.url.empty(); ++retry) {
      verify_url = destination.verify_url;
      const Attempt attempt = destination.part_urls.empty() ? send_whole(destination) : send_parts(destination);
      if (attempt.response.ok()) break;
      if (!attempt.fault.empty()) attempt.pause_or_give_up(retry, action_);
      // Even a refusal may mean that the file has arrived: of a second call to join its parts, say.
      destination = ask_destination();
      const bool worth_repeating = !attempt.fault.empty() || (has_expired(attempt.response) && retry < kRetries);
      if (!destination.url.empty() && !worth_repeating) require_success(client_, attempt.response, action_);
    }
    if (!verify_url.empty()) call(client_, post(verify_url, kJsonType, object().dump()), action_);
    progress_.update(file_.contents.size, format_bytes(file_.contents.size));
    return true;
  }

 private:
  Json object() const { return {{"oid", file_.sha256}, {"size", file_.contents.size}}; }

  Destination ask_destination() {
    const Json question = {{"operation", "upload"},
                           {"transfers", Json::array({"basic", "multipart"})},
                           {"hash_algo", "sha256"},
                           {"ref", {{"name", "main"}}},
                           {"objects", Json::array({object()})}};
    const std::string url = fmt::format("{}/{}.git/info/lfs/objects/batch", client_.settings().endpoint, repo_);
    const Json answer = call(client_, post(url, kLfsType, question.dump()), action_);
    const Json& objects = member(answer, "objects");
    if (!objects.is_array() || objects.size() != 1 || text_field(objects[0], "oid") != file_.sha256) misanswered();
    if (const Json& error = member(objects[0], "error"); !error.is_null()) {
      throw RunError("cannot {}: the Hub refuses it ({}); check the account's storage quota and the file's size",
                     action_, client_.printable(text_field(error, "message")));
    }
    const Json& actions = member(objects[0], "actions");
    const Json& upload = member(actions, "upload");
    if (upload.is_null()) return {};
    Destination destination{text_field(upload, "href"), text_field(member(actions, "verify"), "href")};
    if (origin_of(destination.url).empty()) misanswered();
    if (const Json& header = member(upload, "header"); !member(header, "chunk_size").is_null()) {
      read_parts(header, destination);
    }
    return destination;
  }

  void read_parts(const Json& header, Destination& destination) const {
    const Json& size = header["chunk_size"];
    const int64_t announced = leading_number(size.is_string() ? size.get<std::string>() : size.dump()).value_or(0);
    destination.part_bytes = std::min(announced, file_.contents.size);
    std::map<int64_t, std::string> by_number;
    for (const auto& [key, url] : header.items()) {
      const std::optional<int64_t> number = leading_number(key);
      if (number && key.find_first_not_of("0123456789") == std::string::npos && url.is_string())
        by_number[*number] = url;
    }
    if (announced == 0 || std::ssize(by_number) != ceil_div(file_.contents.size, destination.part_bytes)) misanswered();
    for (const auto& [number, url] : by_number) destination.part_urls.push_back(url);
  }

  [[noreturn]] void misanswered() const {
    throw RunError("cannot {}: the answer does not follow the LFS protocol; check HF_ENDPOINT and any proxy", action_);
  }

  Attempt send_whole(const Destination& destination) {
    sent_.assign(1, 0);
    return Attempt::of(client_, put(destination.url, file_.contents, 0));
  }

  Attempt send_parts(const Destination& destination) {
    const int64_t count = std::ssize(destination.part_urls);
    sent_.assign(count, 0);
    std::vector<std::string> tags(count);
    std::atomic<int64_t> next = 0;
    // Each returns the refusal that stopped it, if one did.
    const auto send_some = [&]() -> std::optional<Response> {
      Client client(client_.settings(), /*has_answered=*/true);
      for (int64_t part = next++; part < count; part = next++) {
        const Body bytes = file_.contents.part(part * destination.part_bytes, destination.part_bytes);
        try {
          Response response = persist(client, put(destination.part_urls[part], bytes, part), action_);
          if (has_expired(response)) {
            next = count;
            return response;
          }
          require_success(client, response, action_);
          tags[part] = response.header("etag");
          if (tags[part].empty()) misanswered();
        } catch (...) {
          next = count;
          throw;
        }
      }
      return std::nullopt;
    };
    std::vector<std::future<std::optional<Response>>> senders(std::min<int64_t>(connections_, count));
    for (auto& sender : senders) sender = std::async(std::launch::async, send_some);
    for (auto& sender : senders) {
      if (std::optional<Response> refusal = sender.get()) return {std::move(*refusal)};
    }
    return join_parts(destination, tags);
  }

  Attempt join_parts(const Destination& destination, const std::vector<std::string>& tags) {
    Json list = {{"oid", file_.sha256}, {"parts", Json::array()}};
    for (size_t i = 0; i < tags.size(); ++i) list["parts"].push_back({{"partNumber", i + 1}, {"etag", tags[i]}});
    Request request = post(destination.url, kLfsType, list.dump());
    request.anonymous = true;
    return {persist(client_, request, action_)};
  }

  Request put(const std::string& url, const Body& bytes, int64_t part) {
    const auto read_and_show = [this, bytes, part](int64_t offset, std::span<std::byte> piece) {
      bytes.read(offset, piece);
      show_progress(part, offset);
    };
    return {.method = "PUT",
            .url = url,
            .body = Body{bytes.size, read_and_show},
            .anonymous = true,
            .silence_timeout = kUploadSilence};
  }

  void show_progress(int64_t part, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    sent_[part] = bytes;
    int64_t total = 0;
    for (const int64_t one : sent_) total += one;
    if (total > 0) {
      progress_.update(total, fmt::format("{} of {}", format_bytes(total), format_bytes(file_.contents.size)));
    }
  }

  Client& client_;
  const std::string& repo_;
  const LargeFile& file_;
  int connections_;
  std::string action_;
  std::mutex mutex_;
  std::vector<int64_t> sent_;  // By part.
  Progress progress_{file_.path, file_.contents.size};
};

}  // namespace

bool store_large_file(Client& client, const std::string& repo, const LargeFile& file, int connections) {
  return Sender(client, repo, file, connections).send();
}

}  // namespace shardtune::hub
