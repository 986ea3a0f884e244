#include "data/split_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kPathsShown = 5;

const std::array<Names, 3> kUsualSplits = {
    {{"train", "training"}, {"validation", "valid", "dev", "val"}, {"test", "testing", "eval", "evaluation"}}};

bool is_data(const std::string& path) {
  constexpr std::array kDescriptions = {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json",
                                        "state.json",  "readme.txt",        "license.txt",        "requirements.txt"};
  return type_of(path) && !path.starts_with('.') && path.find("/.") == std::string::npos &&
         std::ranges::count(kDescriptions, lower_case(fs::path(path).filename().string())) == 0;
}

bool has_word(const std::string& path, const std::string& word) {
  const std::string text = " " + lower_case(path) + " ";
  const auto is_letter = [&](size_t i) { return std::isalpha(static_cast<unsigned char>(text[i])) != 0; };
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    if (!is_letter(at - 1) && !is_letter(at + word.size())) return true;
  }
  return false;
}

// The Hub's own layout, in which train_sft-00000-of-00002.parquet is of train_sft and not of train.
std::string split_in_shard_name(const std::string& path) {
  const std::string name = lower_case(fs::path(path).filename().string());
  const size_t of = name.find("-of-");
  constexpr size_t kNumber = std::string_view("-00000").size();
  return of != std::string::npos && of > kNumber && name[of - kNumber] == '-' ? name.substr(0, of - kNumber) : "";
}

Names with_split(const Names& paths, const std::string& split) {
  Names words = {split};
  for (const Names& usual : kUsualSplits) {
    if (usual.front() == split) words = usual;
  }
  Names found;
  std::ranges::copy_if(paths, std::back_inserter(found), [&](const std::string& path) {
    const std::string shard = split_in_shard_name(path);
    return std::ranges::any_of(words, [&](const std::string& word) {
      return shard.empty() ? has_word(path, word) : shard == word || has_word(fs::path(path).parent_path(), word);
    });
  });
  return found;
}

bool names_a_split(const std::string& path) {
  return std::ranges::any_of(kUsualSplits, [&](const Names& usual) {
    return std::ranges::any_of(usual, [&](const std::string& word) { return has_word(path, word); });
  });
}

std::string examples(const Names& paths) {
  return fmt::format("{}{}", fmt::join(std::span(paths).first(std::min(paths.size(), kPathsShown)), ", "),
                     paths.size() > kPathsShown ? ", ..." : "");
}

std::string without_extensions(const fs::path& path) {
  fs::path bare = path;
  while (type_of(bare)) bare.replace_extension();
  return bare;
}

// The same rows often come in two types of file: under one name, or if they are a split's, under any.
Names in_one_type(const Names& paths, bool are_of_a_split, const std::string& origin) {
  const auto group_of = [&](const std::string& path) { return are_of_a_split ? "" : without_extensions(path); };
  std::map<std::string, std::optional<FileType>> best;
  for (const std::string& path : paths) {
    auto& type = best.try_emplace(group_of(path), type_of(path)).first->second;
    type = std::min(type, type_of(path));
  }
  Names kept;
  Names others;
  for (const std::string& path : paths) (type_of(path) == best.at(group_of(path)) ? kept : others).push_back(path);
  if (!others.empty()) {
    log::warn("{}: left out {}, taken for the rows of {} in another type of file; if they are not, name the files",
              origin, examples(others), examples(kept));
  }
  return kept;
}

}  // namespace

Names files_of_split(Names paths, const Source& source, const std::string& origin) {
  std::erase_if(paths, [](const std::string& path) { return !is_data(path); });
  if (paths.empty())
    throw InputError("{} has no .jsonl, .json, .csv, .tsv, .parquet or .txt file; name one that does", origin);
  const Names all = paths;
  if (!source.subset.empty()) {
    std::erase_if(paths, [&](const auto& path) { return ("/" + path).find("/" + source.subset + "/") == path.npos; });
    if (paths.empty())
      throw InputError("{} has no folder {} for data.subset; its files are {}", origin, source.subset, examples(all));
  }

  const std::string named = lower_case(source.split.name);
  const std::string split = !named.empty() ? named : source.is_validation ? "validation" : "train";
  Names chosen = with_split(paths, split);
  if (chosen.empty() && named.empty() && source.is_validation) chosen = with_split(paths, "test");
  const bool are_of_a_split = !chosen.empty();
  if (chosen.empty() && (named.empty() || named == "train") && std::ranges::none_of(paths, names_a_split))
    chosen = paths;
  if (chosen.empty()) {
    throw InputError("{} has no files of the split {}, only {}; name one with data.{}split", origin, split,
                     examples(paths), source.is_validation ? "validation_" : "");
  }

  Names stray;
  std::ranges::copy_if(paths, std::back_inserter(stray), [&](const std::string& path) {
    return !names_a_split(path) && split_in_shard_name(path).empty() && std::ranges::count(chosen, path) == 0;
  });
  if (!stray.empty() && split == "train")
    log::warn("{}: left out {}, as the split train is {}; to take all, name the files", origin, examples(stray),
              examples(chosen));
  chosen = in_one_type(chosen, are_of_a_split, origin);
  std::set<std::string> folders;
  for (const std::string& path : chosen) folders.insert(path.substr(0, path.find('/') + 1));
  if (folders.size() > 1 && source.subset.empty()) {
    throw InputError("{} has the split {} in several folders ({}); choose one with data.subset, or name the files",
                     origin, split, examples(chosen));
  }
  return chosen;
}

}  // namespace shardtune::data
