#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "hub/errors.h"
#include "hub/http.h"
#include "hub/settings.h"

namespace shardtune::hub {

struct Listing {
  std::string commit;           // Safe as a file name.
  std::set<std::string> files;  // As the server spells them: check one before joining it to a path.
};

struct RemoteFile {
  std::string repo;
  std::string path;
  std::string url;
  std::string tag;  // Names the contents, and is their SHA-256 for a large file. Safe as a file name.
  int64_t size = 0;
};

// The Hub's protocol: addresses, the token, redirects, retries and what its errors mean.
// The token is sent to the endpoint's scheme, host and port alone.
//
// A refusal is an InputError. Faults that outlast the retries are Unreachable, whose message gives the cause only.
class Client {
 public:
  enum class Patience {
    kRetry,
    kOneTry,  // For a caller that has a cached copy to fall back on.
  };

  // Bytes of a file and the offset at which they belong.
  using Receiver = std::function<void(int64_t offset, std::string_view bytes)>;

  explicit Client(Settings settings);

  Listing list(const std::string& repo, const std::string& revision, Patience patience);
  RemoteFile describe(const std::string& repo, const std::string& commit, const std::string& path);

  // Hands `receive` the file from `offset` to its end, in order, resuming where a connection breaks.
  // It goes back to offset 0 if the server cannot resume.
  void read(const RemoteFile& file, int64_t offset, const Receiver& receive);

 private:
  // What a request is about, for messages.
  struct Subject {
    std::string_view repo;
    std::string_view item;  // "revision main", or a file.
  };

  Response send_once(Request request);
  Response send_following_redirects(Request request);
  Response ask(const Request& request, const Subject& subject, Patience patience);
  [[noreturn]] void fail(const Response& response, const Subject& subject) const;
  std::string describe_status(const Response& response) const;
  std::string printable(std::string text) const;

  Settings settings_;
  std::string origin_;
  Http http_;
  bool has_answered_ = false;
};

}  // namespace shardtune::hub
