#include "hub/upload.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "hub/lfs.h"
#include "hub/names.h"
#include "hub/object_ids.h"
#include "hub/write_api.h"

namespace shardtune::hub {
namespace {

constexpr int64_t kSampleBytes = 512;
constexpr size_t kFilesPerQuestion = 256;
constexpr int64_t kMostSmallBytes = int64_t{200} << 20;  // They travel inside the commit, which is held in memory.
constexpr int64_t kSearchedAtOnce = int64_t{32} << 20;
constexpr size_t kShortestRealToken = 8;  // Mirrors take any word as one, and a word may be in any file.

std::string base64(std::string_view bytes) {
  std::string text(4 * ceil_div(std::ssize(bytes), 3) + 1, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                              reinterpret_cast<const unsigned char*>(bytes.data()), static_cast<int>(bytes.size())));
  return text;
}

bool is_utf8(const std::string& text) {
  const Json value = text;
  return value.dump(-1, ' ', false, Json::error_handler_t::ignore) ==
         value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

bool holds_token(std::string_view text, const Settings& settings) {
  return settings.token.size() >= kShortestRealToken && text.find(settings.token) != std::string_view::npos;
}

void check_can_be_published(const LocalFile& file, const Settings& settings) {
  if (!is_repo_path(file.path) || !is_utf8(file.path)) {
    throw InputError("{:?} cannot be a file's name on the Hub; rename it", file.path);
  }
  // Weights have their text in a header, and the rest is not worth reading.
  const bool is_weights = file.path.ends_with(".safetensors") || file.path.ends_with(".gguf");
  const int64_t end = is_weights ? std::min(file.contents.size, kSearchedAtOnce) : file.contents.size;
  for (int64_t offset = 0; offset < end; offset += kSearchedAtOnce) {
    if (!holds_token(file.contents.part(offset, kSearchedAtOnce + std::ssize(settings.token)).text(), settings))
      continue;
    throw InputError("{} contains your Hub token, so nothing was sent; remove the token or the file", file.path);
  }
}

Upload::Upload(Settings settings, UploadOptions options) : client_(std::move(settings)), options_(std::move(options)) {
  require_repo_id(options_.repo);
  if (options_.message.empty() || !is_utf8(options_.message)) {
    throw InputError("the commit message is empty or not UTF-8; write some text");
  }
  if (const std::string& variable = client_.settings().offline_because; !variable.empty()) {
    throw InputError("{} forbids every request to the Hub; unset it to push", variable);
  }
  if (options_.repo.find('/') == std::string::npos) {
    const Request whoami{.url = client_.settings().endpoint + "/api/whoami-v2"};
    options_.repo = text_field(call(client_, whoami, "tell whose repository this is"), "name") + "/" + options_.repo;
    require_repo_id(client_.printable(options_.repo));
  }
  const bool created = create_repository();
  Revision head;
  try {
    head = client_.look_up(options_.repo, "main", Client::Patience::kRetry);
  } catch (const InputError&) {
    head = {};  // It has no commit yet. If anything else is wrong, the next request says so.
  }
  check_audience(head.is_public, created);
  head_ = head.commit;
  if (!head_.empty()) present_ = client_.list(options_.repo, head_, Client::Patience::kRetry);
  if (options_.only_new && present_.size() > present_.count(".gitattributes") && !created) {
    const std::string cause = options_.repo + " exists, so nothing was sent";
    throw CodedError(ErrorCode{"repository_exists", cause},
                     "{}; choose another name, or allow a repository that exists", cause);
  }
  if (created) log::info("Created the {} repository {}", options_.make_public ? "public" : "private", options_.repo);
}

void Upload::check_audience(std::optional<bool> is_public, bool created) {
  if (options_.make_public) {
    if (is_public == false) log::warn("{} exists, and stays private", options_.repo);
    return;
  }
  // A repository without a commit has no listing, and may be public all the same.
  if (!is_public) {
    const Request about{.url = fmt::format("{}/api/models/{}", client_.settings().endpoint, options_.repo)};
    is_public = is_public_in(call(client_, about, fmt::format("tell whether {} is public", options_.repo)));
  }
  if (is_public == false) return;
  if (!is_public) {
    const std::string cause =
        fmt::format("the Hub does not say whether {} is public, so nothing was sent", options_.repo);
    throw CodedError(ErrorCode{"repository_public", cause}, "{}; add --public if it may be", cause);
  }
  if (created) {
    throw RunError("the Hub made {} public though asked for a private one, so nothing was sent; make it private there",
                   options_.repo);
  }
  const std::string cause = options_.repo + " exists and is public, so nothing was sent";
  throw CodedError(ErrorCode{"repository_public", cause}, "{}; add --public to publish there, or choose another name",
                   cause);
}

std::string Upload::api(std::string_view action) const {
  return fmt::format("{}/api/models/{}/{}/main", client_.settings().endpoint, options_.repo, action);
}

bool Upload::create_repository() {
  const size_t slash = options_.repo.find('/');
  const Json repo = {{"name", options_.repo.substr(slash + 1)},
                     {"organization", options_.repo.substr(0, slash)},
                     {"type", "model"},
                     {"visibility", options_.make_public ? "public" : "private"}};
  const Request request = post(client_.settings().endpoint + "/api/repos/create", kJsonType, repo.dump());
  const std::string action = "create " + options_.repo;
  for (int retry = 0;; ++retry) {
    const Response response = persist(client_, request, action);
    const std::string status = client_.describe_status(response);
    if (response.status == 409 && status.find("conflicting operation") != std::string::npos) {
      Attempt{response, status}.pause_or_give_up(retry, action);
      continue;
    }
    if (response.status == 409) return false;
    // A token may have the right to write to a repository but not to create one.
    const bool forbidden = response.status >= 401 && response.status <= 403;
    if (forbidden && persist(client_, {.url = api("revision")}, action).ok()) return false;
    require_success(client_, response, action);
    return true;
  }
}

std::vector<Upload::Verdict> Upload::ask_about(std::span<const Entry> entries) {
  std::vector<Verdict> verdicts;
  for (size_t first = 0; first < entries.size(); first += kFilesPerQuestion) {
    const std::span some = entries.subspan(first, std::min(kFilesPerQuestion, entries.size() - first));
    Json question;
    for (const Entry& entry : some) {
      question["files"].push_back({{"path", entry.path}, {"size", entry.size}, {"sample", base64(entry.sample)}});
    }
    const Json answer = call(client_, post(api("preupload"), kJsonType, question.dump()), "write to " + options_.repo);
    std::map<std::string, Verdict> by_path;
    for (const Json& file : answer.is_object() ? answer.value("files", Json()) : Json()) {
      if (!file.is_object()) continue;
      by_path[text_field(file, "path")] = {text_field(file, "uploadMode") == "lfs",
                                           file.value("shouldIgnore", Json()) == true, text_field(file, "oid")};
    }
    for (const Entry& entry : some) {
      if (!by_path.contains(entry.path)) {
        throw RunError("the Hub did not say how to send {}; check HF_ENDPOINT and any proxy", entry.path);
      }
      verdicts.push_back(by_path[entry.path]);
    }
  }
  return verdicts;
}

std::optional<std::string> Upload::present_card() {
  if (!present_.contains("README.md")) return std::nullopt;
  const RemoteFile file = client_.describe(options_.repo, head_, "README.md");
  std::string text;
  if (file.size > kMostSmallBytes) return text;
  client_.read(file, 0,
               [&](int64_t offset, std::string_view bytes) { text.replace(offset, std::string::npos, bytes); });
  return text;
}

void Upload::check_card(std::span<const LocalFile> files) {
  const auto card = std::ranges::find(files, "README.md", &LocalFile::path);
  if (card == files.end()) return;
  const std::string text = card->contents.part(0, kMostSmallBytes).text();
  if (!is_utf8(text)) throw InputError("README.md is not UTF-8, so no file was sent; save it as UTF-8");
  const Json question = {{"content", text}, {"repoType", "model"}};
  const std::string action = "have README.md checked";
  const Response response =
      persist(client_, post(client_.settings().endpoint + "/api/validate-yaml", kJsonType, question.dump()), action);
  const Json answer = json_body(response);
  const auto messages = [&](const char* key) {
    std::vector<std::string> texts;
    for (const Json& entry : answer.is_object() ? answer.value(key, Json()) : Json())
      texts.push_back(text_field(entry, "message"));
    return client_.printable(fmt::format("{}", fmt::join(texts, "; ")));
  };
  if (const std::string errors = messages("errors"); response.status == 400 && !errors.empty())
    throw InputError("the Hub refuses the metadata of README.md ({}), so no file was sent; correct it", errors);
  require_success(client_, response, action);
  if (const std::string warnings = messages("warnings"); !warnings.empty()) log::warn("README.md: {}", warnings);
}

void Upload::add(std::span<const LocalFile> files) {
  std::vector<Entry> entries;
  for (const LocalFile& file : files) {
    entries.push_back({file.path, file.contents.size, file.contents.part(0, kSampleBytes).text()});
  }
  const std::vector<Verdict> verdicts = ask_about(entries);
  for (size_t i = 0; i < files.size(); ++i) {
    const auto& [path, contents, is_optional] = files[i];
    if (verdicts[i].ignored && !is_optional) {
      throw InputError("the .gitignore of {} would leave out {}, so nothing was committed; change it on the Hub",
                       options_.repo, path);
    }
    if (verdicts[i].ignored) {
      log::warn("leaving out {}, as the repository's .gitignore says", path);
      continue;
    }
    if (verdicts[i].large && contents.size > 0) {
      entries[i].sha256 = hash_of(contents).finish();
      if (!store_large_file(client_, options_.repo, {path, contents, entries[i].sha256}, options_.connections)) {
        log::info("{}: already stored", path);
      }
    } else {
      small_bytes_ += contents.size;
      if (small_bytes_ > kMostSmallBytes) {
        throw InputError(
            "with {}, the files that the Hub keeps in git come to over {}; mark large ones for LFS in the "
            "repository's .gitattributes",
            path, format_bytes(kMostSmallBytes));
      }
      entries[i].contents = contents.text();
    }
    entries_.push_back(std::move(entries[i]));
  }
}

void Upload::delete_others(const std::function<bool(const std::string&)>& is_replaced) {
  for (const std::string& path : present_) {
    if (is_replaced(path) && std::ranges::count(entries_, path, &Entry::path) == 0) deleted_.push_back(path);
  }
}

bool Upload::is_committed() {
  const std::vector<Verdict> verdicts = ask_about(entries_);
  for (size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    const std::string& id = verdicts[i].present_id;
    if (entry.sha256.empty() ? !has_id(Body::of(entry.contents), id) : id != entry.sha256) return false;
  }
  if (deleted_.empty()) return true;
  const std::set<std::string> now = client_.list(options_.repo, "main", Client::Patience::kRetry);
  return std::ranges::none_of(deleted_, [&](const std::string& path) { return now.contains(path); });
}

std::string Upload::commit_lines() const {
  std::string lines;
  const auto add_line = [&](const char* key, const Json& value) {
    lines += Json{{"key", key}, {"value", value}}.dump() + "\n";
  };
  add_line("header", {{"summary", options_.message}, {"description", ""}});
  for (const Entry& entry : entries_) {
    if (entry.sha256.empty()) {
      add_line("file", {{"path", entry.path}, {"content", base64(entry.contents)}, {"encoding", "base64"}});
    } else {
      add_line("lfsFile", {{"path", entry.path}, {"algo", "sha256"}, {"oid", entry.sha256}, {"size", entry.size}});
    }
  }
  for (const std::string& path : deleted_) add_line("deletedFile", {{"path", path}});
  return lines;
}

std::string Upload::commit() {
  const std::string action = "commit to " + options_.repo;
  const Request request = post(api("commit"), "application/x-ndjson", commit_lines());
  std::string address = fmt::format("{}/{}", origin_of(client_.settings().endpoint), options_.repo);
  if (is_committed()) {
    log::info("{} has these files already, so there is nothing to commit", options_.repo);
    return address;
  }
  // A commit whose answer was lost may have been made, so it is repeated only if the files are not there.
  for (int retry = 0; retry == 0 || !is_committed(); ++retry) {
    const Attempt attempt = Attempt::of(client_, request);
    if (attempt.fault.empty()) {
      require_success(client_, attempt.response, action);
      break;
    }
    attempt.pause_or_give_up(retry, action);
  }
  log::info("Committed {}{}", counted(std::ssize(entries_), "file"),
            deleted_.empty() ? "" : client_.printable(fmt::format(", in place of {}", fmt::join(deleted_, ", "))));
  return address;
}

}  // namespace shardtune::hub
