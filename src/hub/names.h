#pragma once

#include <string_view>

// Which names may become part of an address or of a path in the cache. Many of them come from the server.
namespace shardtune::hub {

// "name" or "owner/name", by the Hub's rules.
bool is_repo_id(std::string_view text);
void require_repo_id(std::string_view text);  // Throws InputError.

// Repo, RepoCache and Client know a data set by this before its id.
constexpr std::string_view kDatasetPrefix = "datasets/";
bool is_dataset(std::string_view repo);

// As in s3://bucket/key, which as a path would be a local folder named "s3:".
bool is_url(std::string_view text);

bool is_commit_hash(std::string_view text);
bool is_sha256(std::string_view text);

// Usable as one file name: a blob's tag, or a commit.
bool is_safe_name(std::string_view text);

// Stays below the folder that it is joined to: a file in a repository, or a revision such as "refs/pr/1".
bool is_safe_path(std::string_view text);

// A safe path that also keeps out of .git and .cache, as every file on the Hub does.
bool is_repo_path(std::string_view text);

// Whether a model's file of this name belongs to the processor that prepares images, video and audio for it, as
// preprocessor_config.json does. Mistral's processor reads tekken.json.
bool is_processor_file(std::string_view name);

}  // namespace shardtune::hub
