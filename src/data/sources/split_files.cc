#include "data/sources/split_files.h"

#include <absl/strings/ascii.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <set>
#include <span>

#include "base/error.h"
#include "base/json.h"
#include "base/untrusted_json.h"
#include "data/sources/dataset_card.h"
#include "data/sources/path_pattern.h"
#include "data/sources/same_rows.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

using Files = std::vector<DataFile>;

constexpr int64_t kLargestCard = int64_t{16} << 20;
constexpr const char* kSavedState = "state.json";
constexpr const char* kSavedInfo = "dataset_info.json";
constexpr const char* kSavedSplits = "dataset_dict.json";

// Files that describe a data set, and the lock of a workbook that is open.
constexpr std::array kNotData = {"config.json", kSavedInfo,       "dataset_infos.json", kSavedSplits, "dummy_data.zip",
                                 "readme.txt",  "licen[cs]e.txt", "requirements.txt",   "~$*"};
// Files that likely hold rows, and so must not be passed over in silence.
constexpr std::array kUnsupported = {"*.xls", "*.xlsb", "*.ods", "*.numbers", "*.feather", "*.avro",
                                     "*.orc", "*.xml",  "*.zip", "*.tar",     "*.tgz",     "*.gz",
                                     "*.zst", "*.bz2",  "*.xz",  "*.lz4",     "*.7z"};

bool is_named_as(const std::string& path, std::span<const char* const> patterns) {
  const std::string name = absl::AsciiStrToLower(fs::path(path).filename().string());
  return std::ranges::any_of(patterns, [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; });
}

bool is_data(const std::string& path, const DataFolder& folder) {
  const fs::path file = path;
  const std::string parents = "/" + file.parent_path().string();
  if (("/" + path).find("/.") != std::string::npos || parents.find("/__") != std::string::npos) return false;
  // save_to_disk leaves the first, and a later `map` the second.
  const bool is_of_state = file.filename() == kSavedState || file.filename().string().starts_with("cache-");
  if (is_of_state && folder.has(file.parent_path() / kSavedInfo)) return false;
  return (type_of(file) || is_named_as(path, kUnsupported)) && !is_named_as(path, kNotData);
}

Paths data_paths(const DataFolder& folder) {
  Paths paths = folder.paths;
  std::erase_if(paths, [&](const std::string& path) { return !is_data(path, folder); });
  if (paths.empty()) throw InputError("{} holds no data; name a folder with {}", folder.name, kTypesInWords);
  return paths;
}

Files open_all(const DataFolder& folder, const Paths& paths) {
  Files files;
  for (const std::string& path : paths) files.push_back(folder.open(path));
  return files;
}

std::string split_key(const Source& source) { return source.is_validation ? "data.validation_split" : "data.split"; }

// The key in `splits` of the one that the source asks for.
std::string choose_split(const Splits& splits, const Source& source, const std::string& origin) {
  const std::string& named = source.split.name;
  const bool is_whole = splits.size() == 1 && splits.contains("");
  if (is_whole && (named.empty() || named == "train")) return "";
  const Paths wanted = !named.empty()         ? Paths{named}
                       : source.is_validation ? Paths{"validation", "test"}
                                              : Paths{"train"};
  for (const std::string& name : wanted) {
    if (const std::optional<std::string> found = find_split(splits, name)) return *found;
  }
  if (is_whole)
    throw InputError("{} names {}, but {} has no splits; remove the name", split_key(source), named, origin);
  Paths offered;
  for (const auto& [name, paths] : splits) {
    if (!name.empty()) offered.push_back(paths.empty() ? name : fmt::format("{} ({})", name, paths.front()));
  }
  throw InputError("{} has no split {}, only {}; choose one with {}, or name the files", origin, wanted.front(),
                   examples(offered), split_key(source));
}

// The Hub's list of files is whole, but a folder here may be a download that broke off.
void check_has_all_shards(const DataFolder& folder, const Paths& chosen) {
  if (!folder.is_local) return;
  std::map<std::string, int> present;
  for (const std::string& path : folder.paths) {
    if (const std::optional<Shard> shard = Shard::of(path); shard && type_of(path))
      ++present[shard->series + storage_of(path)];
  }
  for (const std::string& path : chosen) {
    const std::optional<Shard> shard = Shard::of(path);
    if (!shard || !type_of(path)) continue;
    if (const int count = present[shard->series + storage_of(path)]; count < shard->count) {
      throw InputError("{} has only {} of the {} files {}; fetch the rest, or to use a part, name '{}*'", folder.name,
                       count, shard->count, shard->series, folder.name_of(shard->series));
    }
  }
}

void check_is_one_split(const DataFolder& folder, const Paths& chosen) {
  std::set<std::string> in_names;
  bool names_several = false;
  for (const std::string& path : chosen) {
    names_several = names_several || splits_named_in(path).size() > 1;
    for (const std::string& split : splits_named_in(fs::path(path).filename())) in_names.insert(split);
  }
  if (!names_several && in_names.size() < 2) return;
  throw InputError("{}: the paths {} name more than one split; name the files to take, or say in a card which is which",
                   folder.name, examples(chosen));
}

void check_is_one_subset(const DataFolder& folder, const Paths& chosen) {
  std::set<std::string> above;
  for (const std::string& path : chosen) above.insert(folder_above_split(path));
  if (above.size() < 2) return;
  Paths names(above.begin(), above.end());
  if (names.front().empty()) names.front() = "its top";
  throw InputError("{} has rows in several folders ({}); choose one with data.subset, or join them by a pattern",
                   folder.name, examples(names));
}

// A file whose path names no split may be left out only if no row is lost with it.
void check_nothing_is_left_out(const DataFolder& folder, const Splits& splits, const Files& train,
                               RowComparer& comparer) {
  const auto is_copy = [&](const DataFile& file) {
    const std::span one(&file, 1);
    if (comparer.holds_no_rows(file, train.front()) || comparer.are_same(one, train)) return true;
    Files all;
    for (const auto& [name, paths] : splits) {
      if (!name.empty()) std::ranges::move(comparer.without_copies(open_all(folder, paths)), std::back_inserter(all));
    }
    return comparer.are_same(one, all) ||
           std::ranges::any_of(all, [&](const DataFile& other) { return comparer.are_same(one, {&other, 1}); });
  };
  for (const std::string& path : splits.at("")) {
    std::string fault;
    if (type_of(path)) {
      const DataFile file = folder.open(path);
      try {
        if (is_copy(file)) continue;
      } catch (const InputError& error) {
        fault = fmt::format(" ({})", error.what());
      }
    }
    throw InputError(
        "{} would be left out, as its path names no split and it is no copy of {}{}; name the files to take, as in "
        "data.train='{}'",
        folder.name_of(path), train.front().name, fault, train.front().name);
  }
}

// `is_one_subset` tells that the user or the card has chosen this very folder.
Files files_by_path(const DataFolder& folder, const Source& source, bool is_one_subset) {
  const Paths paths = data_paths(folder);
  Splits splits = splits_by_path(paths);
  if (const std::string& name = source.split.name; !name.empty() && name != "train" && !find_split(splits, name)) {
    if (Paths own = paths_with_word(paths, name); !own.empty()) splits[name] = std::move(own);
  }
  // Shards whose common prefix is no split's name are simply the data.
  if (splits.size() == 1 && source.split.name.empty() && splits_named_in(paths.front()).empty()) splits = {{"", paths}};
  const std::string split = choose_split(splits, source, folder.name);
  const Paths& chosen = splits.at(split);
  check_is_one_split(folder, chosen);
  check_has_all_shards(folder, chosen);
  // Before any download, as far as can be: csv/ and parquet/ may turn out to hold the same rows.
  std::map<std::string, Paths> by_storage;
  for (const std::string& path : chosen) by_storage[storage_of(path)].push_back(path);
  for (const auto& [storage, some] : by_storage) {
    if (!is_one_subset) check_is_one_subset(folder, some);
  }

  RowComparer comparer(source.reading);
  Files files = comparer.without_copies(open_all(folder, chosen));
  if (!is_one_subset && by_storage.size() > 1) {
    Paths kept = chosen;
    std::erase_if(kept,
                  [&](const auto& path) { return !std::ranges::count(files, folder.name_of(path), &DataFile::name); });
    check_is_one_subset(folder, kept);
  }
  if (splits.contains("") && split == find_split(splits, "train"))
    check_nothing_is_left_out(folder, splits, files, comparer);
  return files;
}

Paths paths_of_patterns(const DataFolder& folder, const Paths& patterns) {
  Paths paths;
  for (std::string pattern : patterns) {
    // Older releases of `datasets` let **.csv cross folders.
    if (const size_t at = pattern.find("**."); at != std::string::npos) pattern.insert(at + 2, "/*");
    Paths found = matches_among(folder.paths, pattern);
    if (is_pattern(pattern)) std::erase_if(found, [&](const std::string& path) { return !is_data(path, folder); });
    const bool may_match_nothing = is_pattern(pattern) && patterns.size() > 1 && !folder.is_local;
    if (found.empty() && !may_match_nothing) {
      throw InputError("the card names {}, but there is no such file of rows; fetch it, or name the files to take",
                       folder.name_of(pattern));
    }
    std::ranges::move(found, std::back_inserter(paths));
  }
  if (paths.empty()) throw InputError("{} has none of the files that its card names; name those to take", folder.name);
  return paths;
}

Files files_of_config(const DataFolder& top, const DatasetConfig& config, const Source& source) {
  DataFolder folder = top.below(config.folder);
  folder.delimiter = config.delimiter;
  folder.encoding = config.encoding;
  Files files;
  if (config.patterns.empty()) {
    files = files_by_path(folder, source, /*is_one_subset=*/true);
  } else {
    const std::string origin = fmt::format("the config {} of {}", config.name, top.name);
    const Paths paths = paths_of_patterns(folder, config.patterns.at(choose_split(config.patterns, source, origin)));
    check_has_all_shards(folder, paths);
    files = RowComparer(source.reading).without_copies(open_all(folder, paths));
  }
  if (config.has_lines && files.front().type == FileType::kText && source.reading.format == Format::kAuto)
    throw InputError("the card of {} makes a row of each line; add data.format=lines, or text for one text", top.name);
  return files;
}

// The texts in a list that save_to_disk wrote, or the `field` of each of its objects.
Paths saved_names(const DataFolder& folder, const char* file, const char* key, const char* field) {
  Paths names;
  if (folder.has(file)) {
    const nlohmann::json saved = read_large_table(folder.fetch(file));
    for (const nlohmann::json& entry : saved.value(key, nlohmann::json())) {
      const nlohmann::json name = entry.is_object() ? entry.value(field, nlohmann::json()) : entry;
      names.push_back(name.is_string() ? name.get<std::string>() : name.dump());
    }
  }
  if (names.empty()) throw InputError("{} is missing or lists nothing; save the data set again", folder.name_of(file));
  return names;
}

bool is_saved(const DataFolder& folder) {
  return folder.has(kSavedSplits) || (folder.has(kSavedState) && folder.has(kSavedInfo));
}

Files saved_files(DataFolder folder, const Source& source) {
  Splits splits = {{"", {}}};
  if (folder.has(kSavedSplits)) {
    splits.clear();
    for (const std::string& name : saved_names(folder, kSavedSplits, "splits", "")) splits[name] = {};
  }
  folder = folder.below(choose_split(splits, source, folder.name));
  const Paths paths = saved_names(folder, kSavedState, "_data_files", "filename");
  for (const std::string& path : paths) {
    if (!folder.has(path)) throw InputError("{} is missing; copy the whole data set", folder.name_of(path));
  }
  return open_all(folder, paths);
}

// The Hub's Parquet copy has CONFIG/SPLIT/0000.parquet. It writes partial-SPLIT if it stopped early, and SPLIT-part0,
// SPLIT-part1 and so on for very many files.
constexpr std::string_view kPartial = "partial-";

bool is_exported(const DataFolder& folder) {
  const auto is_two_deep = [](const std::string& path) { return std::ranges::count(path, '/') == 2; };
  return folder.is_parquet_export && std::ranges::all_of(data_paths(folder), is_two_deep);
}

std::map<std::string, Splits> exported_configs(const DataFolder& folder) {
  std::map<std::string, Splits> configs;
  for (const std::string& path : data_paths(folder)) {
    const fs::path parent = fs::path(path).parent_path();
    std::string split = parent.filename();
    if (split.starts_with(kPartial)) split.erase(0, kPartial.size());
    configs[parent.parent_path()][split.substr(0, split.rfind("-part"))].push_back(path);
  }
  return configs;
}

Files exported_files(const DataFolder& folder, const Source& source) {
  std::map<std::string, Splits> configs = exported_configs(folder);
  const std::string config = !source.subset.empty() ? source.subset
                             : configs.size() == 1  ? configs.begin()->first
                                                    : "default";
  if (!configs.contains(config)) {
    Paths names;
    for (const auto& [name, splits] : configs) names.push_back(name);
    throw InputError("{} has the configs {}; choose one with data.subset", folder.name, examples(names));
  }
  const Paths& paths = configs[config].at(choose_split(configs[config], source, folder.name));
  if (const fs::path parent = fs::path(paths.front()).parent_path(); parent.filename().string().starts_with(kPartial)) {
    throw InputError("{} holds only the first rows of the split; drop the revision, or to use that part, name '{}'",
                     folder.name_of(parent), folder.name_of(parent / "*"));
  }
  return open_all(folder, paths);
}

// Without a card to say, a subset is a folder at any depth, or the files of that name.
struct Subset {
  DataFolder folder;
  bool is_one_folder = false;
};

Subset find_subset(DataFolder folder, const std::string& name) {
  const std::string subset = (fs::path(name) / "").lexically_normal().parent_path();
  const Paths all = data_paths(folder);
  std::set<std::string> places;
  Paths paths;
  for (const std::string& path : all) {
    const size_t at = ("/" + path).find("/" + subset + "/");
    if (at != std::string::npos) places.insert(path.substr(0, at + subset.size()));
    if (at != std::string::npos || fs::path(path).filename() == subset + storage_of(path)) paths.push_back(path);
  }
  if (paths.empty())
    throw InputError("{} has no folder {} for data.subset; its files are {}", folder.name, subset, examples(all));
  if (places.size() == 1) return {folder.below(*places.begin()), /*is_one_folder=*/true};
  folder.paths = paths;
  return {folder};
}

// Where the files are, if the card does not say.
Subset subset_without_config(const DataFolder& folder, const DatasetCard& card, const std::string& subset) {
  const bool is_only_config = card.bare_names.empty() ? subset == "default" : card.bare_names == Paths{subset};
  if (subset.empty() || (is_only_config && folder.below(subset).paths.empty())) return {folder};
  return find_subset(folder, subset);
}

std::string card_file(const DataFolder& folder, const char* name) {
  const auto path =
      std::ranges::find(folder.paths, name, [](const std::string& file) { return absl::AsciiStrToLower(file); });
  return path == folder.paths.end() ? "" : read_bounded_file(folder.fetch(*path), kLargestCard);
}

template <typename Map>
Paths keys_of(const Map& map) {
  Paths keys;
  for (const auto& [key, value] : map) {
    if (!key.empty()) keys.push_back(key);
  }
  return keys;
}

// The folders that check_is_one_subset would ask to choose among, if there are several.
Paths folders_with_rows(const DataFolder& folder) {
  if (is_saved(folder)) return {};
  const Splits splits = splits_by_path(data_paths(folder));
  std::map<std::string, std::set<std::string>> by_storage;
  const std::optional<std::string> train = find_split(splits, "train");
  for (const std::string& path : train ? splits.at(*train) : data_paths(folder))
    by_storage[storage_of(path)].insert(folder_above_split(path));
  for (const auto& [storage, above] : by_storage) {
    if (above.size() > 1) return {above.upper_bound(""), above.end()};
  }
  return {};
}

Paths splits_of_subset(const DataFolder& folder, const DatasetCard& card, const std::string& subset) {
  if (card.config && !card.config->patterns.empty()) return keys_of(card.config->patterns);
  const DataFolder inner =
      card.config ? folder.below(card.config->folder) : subset_without_config(folder, card, subset).folder;
  if (!card.config && is_saved(inner))
    return inner.has(kSavedSplits) ? saved_names(inner, kSavedSplits, "splits", "") : Paths();
  return keys_of(splits_by_path(data_paths(inner)));
}

}  // namespace

bool DataFolder::has(const std::string& path) const { return std::ranges::binary_search(paths, path); }

std::string DataFolder::name_of(const std::string& path) const { return fs::path(name) / path; }

DataFolder DataFolder::below(const std::string& folder) const {
  const std::string prefix = (fs::path(folder) / "").lexically_normal();
  if (prefix.empty() || prefix == "." || prefix == "./") return *this;
  DataFolder inner = *this;
  inner.name = name_of(prefix.substr(0, prefix.size() - 1));
  std::erase_if(inner.paths, [&](const std::string& path) { return !path.starts_with(prefix); });
  for (std::string& path : inner.paths) path.erase(0, prefix.size());
  inner.fetch = [outer = fetch, prefix](const std::string& path) { return outer(prefix + path); };
  return inner;
}

DataFile DataFolder::open(const std::string& path) const {
  if (!type_of(path))
    throw InputError("{} cannot be read; save it as {}, or name the other files", name_of(path), kTypesInWords);
  DataFile file = DataFile::at(fetch(path), name_of(path));
  if (file.type == FileType::kCsv || file.type == FileType::kTsv) file.delimiter = delimiter;
  file.encoding = encoding;
  return file;
}

Files files_of_split(const DataFolder& folder, const Source& source) {
  if (is_exported(folder)) return exported_files(folder, source);
  const DatasetCard card = DatasetCard::parse(card_file(folder, "readme.md"), card_file(folder, ".huggingface.yaml"),
                                              source.subset, folder.name);
  if (card.config) return files_of_config(folder, *card.config, source);
  const auto [inner, is_one_folder] = subset_without_config(folder, card, source.subset);
  return is_saved(inner) ? saved_files(inner, source) : files_by_path(inner, source, is_one_folder);
}

Offer offer_of(const DataFolder& folder, const std::string& subset) {
  Offer offer{.subset = subset};
  const auto settle = [&](const std::string& usual) {
    if (offer.subset.empty()) offer.subset = !usual.empty() || offer.subsets.empty() ? usual : offer.subsets.front();
  };
  if (is_exported(folder)) {
    std::map<std::string, Splits> configs = exported_configs(folder);
    offer.subsets = keys_of(configs);
    settle(configs.contains("default") ? "default" : "");
    offer.splits = keys_of(configs[offer.subset]);
    return offer;
  }
  const std::string readme = card_file(folder, "readme.md");
  const std::string yaml = card_file(folder, ".huggingface.yaml");
  const auto [names, usual] = DatasetCard::config_names(readme, yaml, folder.name);
  offer.subsets = names.empty() ? folders_with_rows(folder) : names;
  settle(usual);
  offer.splits = splits_of_subset(folder, DatasetCard::parse(readme, yaml, offer.subset, folder.name), offer.subset);
  return offer;
}

}  // namespace shardtune::data
