#include "hub/names.h"

#include <algorithm>

#include "base/error.h"

namespace shardtune::hub {
namespace {

constexpr size_t kLongestRepoName = 96;
constexpr size_t kLongestTag = 200;  // Leaves room for a suffix within a file name's 255 bytes.

bool is_word_character(char c) {
  return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

bool is_name(std::string_view text, size_t longest) {
  return !text.empty() && text.size() <= longest && is_word_character(text.front()) && is_word_character(text.back()) &&
         std::ranges::all_of(text, [](char c) { return is_word_character(c) || c == '-' || c == '.'; });
}

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

}  // namespace

bool is_repo_id(std::string_view text) {
  if (has(text, "--") || has(text, "..") || text.ends_with(".git")) return false;
  const size_t slash = text.find('/');
  if (slash == std::string_view::npos) return is_name(text, kLongestRepoName);
  return is_name(text.substr(0, slash), kLongestRepoName) && is_name(text.substr(slash + 1), kLongestRepoName);
}

void require_repo_id(std::string_view text) {
  if (is_repo_id(text)) return;
  throw InputError("{:?} is not a Hub id; write owner/name, each of up to {} letters, digits, '-', '_' or '.'", text,
                   kLongestRepoName);
}

bool is_dataset(std::string_view repo) {
  return repo.starts_with(kDatasetPrefix) && !is_repo_id(repo) && is_repo_id(repo.substr(kDatasetPrefix.size()));
}

bool is_url(std::string_view text) {
  const size_t colon = text.find("://");
  return colon != std::string_view::npos && colon > 0 && text.find('/') > colon;
}

bool is_commit_hash(std::string_view text) { return is_hex(text, 40); }

bool is_sha256(std::string_view text) { return is_hex(text, 64); }

bool is_safe_name(std::string_view text) { return is_name(text, kLongestTag); }

bool is_safe_path(std::string_view text) {
  if (std::ranges::any_of(text, [](unsigned char c) { return c < ' ' || c == '\\'; })) return false;
  while (true) {
    const size_t slash = text.find('/');
    const std::string_view part = text.substr(0, slash);
    if (part.empty() || part == "." || part == "..") return false;
    if (slash == std::string_view::npos) return true;
    text.remove_prefix(slash + 1);
  }
}

bool is_repo_path(std::string_view text) {
  const std::string folders = fmt::format("/{}/", text);
  return is_safe_path(text) && !has(folders, "/.git/") && !has(folders, "/.cache/");
}

bool is_processor_file(std::string_view name) {
  return is_safe_name(name) && (name.ends_with("processor_config.json") || name == "tekken.json");
}

}  // namespace shardtune::hub
