#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "hub/client.h"

namespace shardtune::hub {

struct UploadOptions {
  std::string repo;          // "owner/name", or "name" for one of the token's owner.
  bool make_public = false;  // Without it, nothing is sent to a repository that is public.
  bool only_new = false;     // An empty repository counts, since a push that failed leaves one.
  std::string message = "Upload with shardtune";
  int connections = 8;
};

struct LocalFile {
  std::string path;  // In the repository.
  Body contents;
  bool is_optional = false;  // Then the repository's .gitignore may leave it out.
};

// Throws InputError if the file's name cannot be one in a repository, or if it holds the token.
void check_can_be_published(const LocalFile& file, const Settings& settings);

bool holds_token(std::string_view text, const Settings& settings);

// One commit to the main branch of a model repository. Nothing shows there before `commit`.
// Throws InputError for the token and its rights, and Unreachable for faults that outlast the retries.
class Upload {
 public:
  // Creates the repository unless it exists.
  Upload(Settings settings, UploadOptions options);

  // The README.md that the repository has now, if any. Of one that is too large to hold, only that it is there.
  std::optional<std::string> present_card();

  // Throws InputError if the Hub would refuse the commit for the README.md among `files`. Call it before any is sent.
  void check_card(std::span<const LocalFile> files);

  // Sends the large files that the Hub lacks, and keeps the small ones for the commit. It needs none afterwards.
  void add(std::span<const LocalFile> files);

  // Makes the commit delete the repository's files that pass the test and have not been added.
  void delete_others(const std::function<bool(const std::string&)>& is_replaced);

  // Commits unless nothing would change, and returns the repository's address.
  std::string commit();

 private:
  struct Entry {
    std::string path;
    int64_t size = 0;
    std::string sample;    // Its first bytes, by which the Hub tells text from binary.
    std::string sha256;    // Of a large file,
    std::string contents;  // or a small one itself.
  };
  struct Verdict {
    bool large = false;
    bool ignored = false;
    std::string present_id;  // Of the file that the repository has at that path.
  };

  std::string api(std::string_view action) const;
  bool create_repository();
  void check_audience(std::optional<bool> is_public, bool created);
  std::vector<Verdict> ask_about(std::span<const Entry> entries);
  bool is_committed();
  std::string commit_lines() const;

  Client client_;
  UploadOptions options_;
  std::string head_;               // The last commit before this one, if there is any,
  std::set<std::string> present_;  // and its files.
  std::vector<Entry> entries_;
  std::vector<std::string> deleted_;
  int64_t small_bytes_ = 0;
};

}  // namespace shardtune::hub
