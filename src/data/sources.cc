#include "data/sources.h"

#include <fmt/ranges.h>
#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "data/split_files.h"
#include "hub/names.h"
#include "hub/repo.h"

namespace shardtune::data {
namespace {

constexpr std::string_view kHubPrefix = "hf://datasets/";
constexpr const char* kWildcards = "*?[";

struct HubAddress {
  std::string id;
  std::string revision;
  std::string pattern;  // Empty for the files of the split.
};

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

// data/train.csv is a valid id too, but far more likely a file that is missing.
std::optional<HubAddress> hub_address(std::string_view entry) {
  const bool is_explicit = entry.starts_with(kHubPrefix);
  if (!is_explicit && (is_there(entry) || type_of(entry) || std::ranges::count(entry, '/') != 1)) return std::nullopt;
  const std::string_view rest = entry.substr(is_explicit ? kHubPrefix.size() : 0);
  const size_t slash = rest.find('/', rest.find('/') + 1);
  const std::string_view named = rest.substr(0, slash);
  const size_t at = named.find('@');
  HubAddress address{std::string(named.substr(0, at)),
                     at == std::string_view::npos ? "main" : std::string(named.substr(at + 1)),
                     slash == std::string_view::npos ? "" : std::string(rest.substr(slash + 1))};
  if (address.id.find('/') != std::string::npos && hub::is_repo_id(address.id)) return address;
  if (is_explicit) throw InputError("{} names no data set; write {}owner/name", entry, kHubPrefix);
  return std::nullopt;
}

// Files that are named are taken whole, so training has them too.
void check_needs_no_choice(const std::string& entry, const Source& source) {
  if (source.is_second_split) {
    throw InputError(
        "data.validation_split is {}, but {} has no splits; name a file in data.validation, or a slice such as [95%:]",
        source.split_text, entry);
  }
  if (source.is_validation) return;
  if (!source.subset.empty()) log::warn("data.subset has no effect on {}, which is not a folder", entry);
  if (!source.split.name.empty() && source.split.name != "train")
    log::warn("the name in data.split has no effect on {}, which has no splits", entry);
}

std::vector<DataFile> files_on_hub(const HubAddress& address, const Source& source, bool may_download) {
  hub::Settings settings = hub::Settings::from_environment();
  if (!source.hub_token.empty()) {
    settings.token = source.hub_token;
    settings.token_source = "the studio";
  }
  if (!may_download && settings.offline_because.empty()) settings.offline_because = "this command";
  hub::Repo repo(settings, std::string(hub::kDatasetPrefix) + address.id, address.revision);
  std::vector<std::string> paths;
  std::ranges::copy_if(repo.files(), std::back_inserter(paths), [&](const std::string& path) {
    return hub::is_repo_path(path) &&
           (address.pattern.empty() || fnmatch(address.pattern.c_str(), path.c_str(), 0) == 0);
  });
  if (address.pattern.empty()) {
    paths = files_of_split(paths, source, address.id);
  } else {
    check_needs_no_choice(address.id + "/" + address.pattern, source);
  }
  if (paths.empty()) throw InputError("{} has no file that matches {}; check the pattern", address.id, address.pattern);
  std::vector<DataFile> files;
  for (const std::string& path : paths) {
    repo.fetch(path);
    files.push_back(DataFile::at(repo.folder() / path, address.id + "/" + path));
  }
  repo.remember_revision();
  return files;
}

std::vector<std::string> paths_in_folder(const fs::path& folder, const Source& source) {
  std::set<std::string> inside;
  std::error_code unreadable;
  for (fs::recursive_directory_iterator entry(folder, unreadable); !unreadable && entry != fs::end(entry);
       entry.increment(unreadable)) {
    if (std::error_code broken; entry->is_regular_file(broken)) inside.insert(entry->path().lexically_relative(folder));
  }
  if (unreadable) throw InputError("cannot read {}: {}; check its permissions", folder.string(), unreadable.message());
  std::vector<std::string> paths = files_of_split({inside.begin(), inside.end()}, source, folder);
  for (std::string& path : paths) path.assign(folder / path);
  return paths;
}

std::vector<std::string> globbed(const std::string& pattern) {
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> release(&found, globfree);
  if (glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found) != 0) return {};
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

std::string escaped(const std::string& path) {
  std::string pattern;
  for (const char c : path)
    pattern += c == '\\' || std::strchr(kWildcards, c) != nullptr ? std::string{'\\', c} : std::string{c};
  return pattern;
}

// glob takes ** for *. As in a shell, it leads neither into hidden folders nor through links.
void add_matches(const std::string& pattern, std::set<std::string>& paths) {
  const size_t at = ("/" + pattern + "/").find("/**/");
  if (at == std::string::npos) {
    std::ranges::move(globbed(pattern), std::inserter(paths, paths.end()));
    return;
  }
  const std::string rest = at + 2 == pattern.size() ? "*.*" : pattern.substr(at + 3);
  for (const std::string& folder : at == 0 ? std::vector<std::string>{""} : globbed(pattern.substr(0, at))) {
    add_matches(escaped(folder) + rest, paths);
    std::error_code unreadable;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder + ".", unreadable)) {
      const std::string name = entry.path().filename();
      if (!name.starts_with('.') && entry.symlink_status(unreadable).type() == fs::file_type::directory)
        add_matches(fmt::format("{}/**/{}", escaped(folder + name), rest), paths);
    }
  }
}

std::vector<std::string> paths_matching(const std::string& pattern) {
  std::set<std::string> paths;  // By bytes, and so alike on every host.
  add_matches(pattern, paths);
  if (paths.empty()) throw InputError("no file matches {}; check the pattern", pattern);
  return {paths.begin(), paths.end()};
}

std::vector<std::string> local_paths(const std::string& entry, const Source& source) {
  if (std::error_code unreadable; fs::is_directory(entry, unreadable)) return paths_in_folder(entry, source);
  check_needs_no_choice(entry, source);
  if (is_there(entry)) return {entry};
  if (entry.find_first_of(kWildcards) != std::string::npos) return paths_matching(entry);
  if (entry.find("://") != std::string::npos)
    throw InputError("{} is an address; download the file, or name a Hub data set as owner/name", entry);
  if (std::error_code error; fs::status(entry, error).type() != fs::file_type::not_found) return {entry};
  throw InputError("{} does not exist; check the path", entry);
}

}  // namespace

Source Source::of_training(const DataOptions& options) {
  if (options.train.empty()) throw InputError("data.train is not set; add data.train=FILE");
  return {options.train, options.split, Split::parse(options.split, "data.split"), options.subset};
}

Source Source::of_validation(const DataOptions& options) {
  Source source{options.validation.empty() ? options.train : options.validation, options.validation_split,
                Split::parse(options.validation_split, "data.validation_split"), options.subset,
                /*is_validation=*/true};
  const std::string& name = source.split.name;
  source.is_second_split = source.entries == options.train && !name.empty() && name != "train" &&
                           name != Split::parse(options.split, "data.split").name;
  return source;
}

std::vector<DataFile> Source::files(bool may_download) const {
  std::vector<DataFile> all;
  for (const std::string& entry : entries) {
    if (const std::optional<HubAddress> address = hub_address(entry)) {
      std::ranges::move(files_on_hub(*address, *this, may_download), std::back_inserter(all));
    } else {
      for (const std::string& path : local_paths(entry, *this)) all.push_back(DataFile::at(path, path));
    }
  }
  return all;
}

std::string Source::name() const {
  return fmt::format("{}{}{}", fmt::join(entries, ", "), split_text.empty() ? "" : " ", split_text);
}

std::string short_name(const DataOptions& options) {
  if (options.train.empty()) return "";
  const fs::path first = (fs::path(options.train.front()) / "").parent_path();
  std::string name = first.stem();
  if (is_there(first)) return name;
  std::erase_if(name, [](char c) { return c == '*' || c == '?'; });
  return name.empty() ? "data" : name;
}

}  // namespace shardtune::data
