#include "data/sources/sources.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/near_path.h"
#include "data/sources/path_pattern.h"
#include "data/sources/split_files.h"
#include "hub/errors.h"
#include "hub/names.h"
#include "hub/repo.h"
#include "hub/web_address.h"

namespace shardtune::data {
namespace {

constexpr std::string_view kHubPrefix = "hf://datasets/";
constexpr const char* kParquetRevision = "refs/convert/parquet";

struct HubAddress {
  std::string name;  // Up to the path.
  std::string id;
  std::string revision = "main";
  std::string path;  // A file, a pattern or a folder. Empty for the whole.
};

// What an entry gives.
struct Found {
  std::vector<DataFile> files;
  bool is_data_set = false;  // In which the subset and the split have chosen.
};

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

// A slash ends the revision in an address, unless it is escaped or in one of the Hub's own refs.
size_t revision_length(std::string_view text) {
  for (const std::string_view ref : {"refs/convert/", "refs/pr/"}) {
    if (text.starts_with(ref)) return std::min(text.find('/', ref.size()), text.size());
  }
  return std::min(text.find('/'), text.size());
}

// data/train.csv is a valid id too, but far more likely a file that is missing.
std::optional<HubAddress> hub_address(std::string_view entry) {
  const bool is_explicit = entry.starts_with(kHubPrefix);
  if (!is_explicit && (is_there(entry) || type_of(entry))) return std::nullopt;
  const std::string_view whole = entry.substr(is_explicit ? kHubPrefix.size() : 0);
  HubAddress address{.id = std::string(whole.substr(0, whole.find_first_of("/@", whole.find('/') + 1)))};
  std::string_view rest = whole.substr(address.id.size());
  if (rest.starts_with('@')) {
    rest.remove_prefix(1);
    const size_t length = is_explicit ? revision_length(rest) : rest.size();
    address.revision = hub::percent_decode(rest.substr(0, length));
    rest.remove_prefix(length);
  }
  address.name = fmt::format("{}{}", kHubPrefix, whole.substr(0, whole.size() - rest.size()));
  address.path = rest.substr(rest.empty() ? 0 : 1);
  const bool is_id = address.id.find('/') != std::string::npos && hub::is_repo_id(address.id);
  if (is_id && (is_explicit || rest.empty())) return address;
  if (is_explicit) throw InputError("{} names no data set; write {}owner/name", entry, kHubPrefix);
  return std::nullopt;
}

// Files that are named are taken whole, so training has them too.
void check_is_not_second_split(const std::string& entry, const Source& source) {
  if (!source.is_second_split) return;
  throw InputError(
      "data.validation_split is {}, but {} has no splits; name a file in data.validation, or a slice such as [95%:]",
      source.split_text, entry);
}

// Among files that are named, a split or a subset chooses nothing. It must then be true of them as they are.
void check_needs_no_choice(const std::vector<DataFile>& files, const Source& source) {
  const std::string& split = source.split.name;
  std::set<std::string> folders;
  for (const DataFile& file : files) {
    const fs::path path = file.name;
    folders.insert(path.parent_path());
    if (split.empty() || split == "train") continue;
    const std::string name = path.filename();
    const Paths named = splits_named_in(name);
    const bool is_of_split = named == Paths{split} || !paths_with_word({name}, split).empty();
    // A file whose name gives no split is placed by its folder, or by being named as validation data.
    const bool is_placed_in_split = named.empty() && (source.is_validation || path.parent_path().filename() == split);
    if (is_of_split || is_placed_in_split) continue;
    throw InputError("{} names {}, but {} has no splits; remove the name, or give the data set in place of its files",
                     source.is_validation ? "data.validation_split" : "data.split", split, file.name);
  }
  if (source.subset.empty() || source.is_validation) return;
  const auto is_in_subset = [&](const std::string& folder) {
    return ("/" + folder + "/").find("/" + source.subset + "/") != std::string::npos;
  };
  if (std::ranges::all_of(folders, is_in_subset)) return;
  if (std::ranges::any_of(folders, is_in_subset)) {
    throw InputError("data.subset is {}, but {} takes files from other folders too; put the subset into the pattern",
                     source.subset, source.name());
  }
  if (source.reading.validation.empty())
    log::warn("data.subset has no effect on {}, which is no data set", source.name());
}

hub::Repo open_repo(const HubAddress& address, const Source& source, bool may_download) {
  hub::Settings settings = hub::Settings::from_environment();
  if (!source.hub_token.empty()) {
    settings.token = source.hub_token;
    settings.token_source = "the studio";
  }
  if (!may_download && settings.offline_because.empty()) settings.offline_because = "this command";
  return {settings, std::string(hub::kDatasetPrefix) + address.id, address.revision};
}

// `repo` must outlive it.
DataFolder top_folder(hub::Repo& repo, const HubAddress& address) {
  DataFolder top{.name = address.name,
                 .fetch =
                     [&](const std::string& path) {
                       repo.fetch(path);
                       return repo.folder() / path;
                     },
                 .is_parquet_export = address.revision == kParquetRevision && address.path.empty()};
  std::ranges::copy_if(repo.files(), std::back_inserter(top.paths), hub::is_repo_path);
  return top;
}

Found find_on_hub(const HubAddress& address, const Source& source, bool may_download) {
  hub::Repo repo = open_repo(address, source, may_download);
  const DataFolder top = top_folder(repo, address);
  Found found;
  if (const DataFolder folder = top.below(address.path); address.path.empty() || !folder.paths.empty()) {
    found = {files_of_split(folder, source), /*is_data_set=*/true};
  } else {
    check_is_not_second_split(top.name_of(address.path), source);
    for (const std::string& path : matches_among(top.paths, address.path)) found.files.push_back(top.open(path));
    if (found.files.empty()) throw InputError("no file matches {}; check the pattern", top.name_of(address.path));
  }
  repo.remember_revision();
  return found;
}

// Links to folders are not followed, as they may lead in a circle, so the rows behind one would be lost.
void check_hides_no_rows(const fs::path& link, const fs::path& folder) {
  std::error_code unreadable;
  const fs::path target = fs::canonical(link, unreadable);
  const bool is_hidden = ("/" + link.lexically_relative(folder).string()).find("/.") != std::string::npos;
  if (is_hidden || *target.lexically_relative(fs::canonical(folder)).begin() != "..") return;
  for (fs::recursive_directory_iterator entry(target, unreadable); !unreadable && entry != fs::end(entry);
       entry.increment(unreadable)) {
    if (type_of(entry->path()))
      throw InputError("{} is a link to a folder, which is not followed; name the files to take", link.string());
  }
}

DataFolder local_folder(const fs::path& folder) {
  std::set<std::string> inside;
  std::error_code unreadable;
  for (fs::recursive_directory_iterator entry(folder, unreadable); !unreadable && entry != fs::end(entry);
       entry.increment(unreadable)) {
    // A link that leads nowhere counts, so that it is reported if it is needed.
    std::error_code broken;
    if (entry->is_regular_file(broken) || !entry->exists(broken)) {
      inside.insert(entry->path().lexically_relative(folder));
    } else if (entry->is_symlink(broken) && entry->is_directory(broken)) {
      check_hides_no_rows(entry->path(), folder);
    }
  }
  if (unreadable) throw InputError("cannot read {}: {}; check its permissions", folder.string(), unreadable.message());
  return {.name = folder,
          .paths = {inside.begin(), inside.end()},
          .fetch = [folder](const std::string& path) { return folder / path; },
          .is_local = true};
}

Paths named_paths(const std::string& entry) {
  if (is_there(entry)) return {entry};
  if (entry.find("://") != std::string::npos)
    throw InputError("{} is an address; download the file, or name a Hub data set as owner/name", entry);
  if (is_pattern(entry)) {
    Paths paths = matches_on_disk(entry);
    if (paths.empty()) throw InputError("no file matches {}; check the pattern", entry);
    return paths;
  }
  if (std::error_code error; fs::status(entry, error).type() != fs::file_type::not_found) return {entry};
  throw InputError("{} does not exist; {}", entry, near_path_or(entry, "check the path"));
}

Found find_here(const std::string& entry, const Source& source) {
  if (std::error_code unreadable; fs::is_directory(entry, unreadable))
    return {files_of_split(local_folder(entry), source), /*is_data_set=*/true};
  check_is_not_second_split(entry, source);
  Found found;
  for (const std::string& path : named_paths(entry)) found.files.push_back(DataFile::at(path, path));
  return found;
}

Found find_entry(const std::string& entry, const Source& source, bool may_download) {
  const std::optional<HubAddress> address = hub_address(entry);
  if (!address) return find_here(entry, source);
  try {
    return find_on_hub(*address, source, may_download);
  } catch (const hub::UnknownRepo&) {
    if (!near_path(entry)) throw;
    throw InputError("{} does not exist, and the Hub has no such data set; {}", entry, near_path_or(entry, ""));
  }
}

}  // namespace

Source Source::of_training(const DataOptions& options) {
  if (options.train.empty()) throw InputError("data.train is not set; add data.train=FILE");
  return {.entries = options.train,
          .split_text = options.split,
          .split = Split::parse(options.split, "data.split"),
          .subset = options.subset,
          .reading = options};
}

Source Source::of_validation(const DataOptions& options) {
  Source source{.entries = options.validation.empty() ? options.train : options.validation,
                .split_text = options.validation_split,
                .split = Split::parse(options.validation_split, "data.validation_split"),
                .subset = options.subset,
                .is_validation = true,
                .reading = options};
  const std::string& name = source.split.name;
  source.is_second_split = source.entries == options.train && !name.empty() && name != "train" &&
                           name != Split::parse(options.split, "data.split").name;
  return source;
}

std::vector<DataFile> Source::files(bool may_download) const {
  std::vector<DataFile> all;
  bool has_data_set = false;
  for (const std::string& entry : entries) {
    Found found = find_entry(hub::data_set_at(entry).value_or(entry), *this, may_download);
    std::ranges::move(found.files, std::back_inserter(all));
    has_data_set = has_data_set || found.is_data_set;
  }
  if (!has_data_set) check_needs_no_choice(all, *this);
  return all;
}

Offer Source::offer() const {
  const std::string entry = hub::data_set_at(entries.front()).value_or(entries.front());
  if (std::error_code unreadable; fs::is_directory(entry, unreadable)) return offer_of(local_folder(entry), subset);
  const std::optional<HubAddress> address = hub_address(entry);
  if (!address) {
    named_paths(entry);  // Refuses a file that is missing.
    return {};
  }
  hub::Repo repo = open_repo(*address, *this, /*may_download=*/true);
  const DataFolder folder = top_folder(repo, *address).below(address->path);
  Offer offered = folder.paths.empty() && !address->path.empty() ? Offer() : offer_of(folder, subset);
  offered.is_on_hub = true;
  return offered;
}

std::string Source::name() const {
  return fmt::format("{}{}{}", fmt::join(entries, ", "), split_text.empty() ? "" : " ", split_text);
}

std::string short_name(const DataOptions& options) {
  if (options.train.empty()) return "";
  std::string entry = options.train.front();
  if (const std::optional<std::string> on_hub = hub::data_set_at(entry)) entry = on_hub->substr(0, on_hub->find('@'));
  const fs::path first = (fs::path(entry.substr(0, entry.find("@refs"))) / "").parent_path();
  std::string name = first.stem();
  if (is_there(first)) return name;
  std::erase_if(name, [](char c) { return c == '*' || c == '?'; });
  return name.empty() ? "data" : name;
}

}  // namespace shardtune::data
