#include "data/sources/dataset_card.h"

#include <absl/strings/ascii.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <string_view>

#include "base/error.h"
#include "base/file.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kMostPatterns = 100'000;  // YAML's aliases could make billions of a small card.

// The parameters of `datasets`' readers that would change the rows, each with the value that leaves them alone.
// The rest tune speed or types, or forgive faults that are errors here.
constexpr auto kParametersNotOffered = std::to_array<std::pair<const char*, std::string_view>>({
    {"header", "infer"},
    {"names", ""},
    {"column_names", ""},
    {"index_col", ""},
    {"usecols", ""},
    {"converters", ""},
    {"true_values", ""},
    {"false_values", ""},
    {"skipinitialspace", "false"},
    {"skiprows", "0"},
    {"skipfooter", "0"},
    {"nrows", ""},
    {"na_values", ""},
    {"thousands", ""},
    {"decimal", "."},
    {"quotechar", "\""},
    {"quoting", "0"},
    {"doublequote", "true"},
    {"escapechar", ""},
    {"comment", ""},
    {"lineterminator", "\n"},
    {"dialect", "excel"},
    {"field", ""},
    {"columns", ""},
    {"filters", ""},
    {"keep_linebreaks", "false"},
    {"<<", ""},
});

std::string with_line_feeds(std::string text) {
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  return text;
}

std::string_view front_matter(std::string_view readme) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (readme.starts_with(kByteOrderMark)) readme.remove_prefix(kByteOrderMark.size());
  const char* start = nullptr;
  for (const auto part : std::views::split(readme, '\n')) {
    const std::string_view line(part.begin(), part.end());
    const bool is_rule = (start == nullptr || line.starts_with("---")) && trimmed(line) == "---";
    if (start != nullptr && is_rule) return {start, static_cast<size_t>(line.begin() - start)};
    if (start == nullptr && !is_rule && !is_blank(line)) break;
    if (is_rule) start = line.data();
  }
  return start == nullptr ? std::string_view() : std::string_view(start, readme.data() + readme.size());
}

// Null if there is none. yaml-cpp's own answer to that throws at any use.
YAML::Node member(const YAML::Node& map, const char* key) {
  return map.IsMap() && map[key].IsDefined() ? map[key] : YAML::Node(YAML::NodeType::Null);
}

std::string text_of(const YAML::Node& map, const char* key) {
  const YAML::Node value = member(map, key);
  return value.IsNull() ? "" : value.as<std::string>();
}

std::vector<YAML::Node> one_or_list(const YAML::Node& node) {
  std::vector<YAML::Node> entries;
  if (node.IsSequence()) {
    for (const auto& entry : node) entries.emplace_back(static_cast<const YAML::Node&>(entry));
  } else if (!node.IsNull()) {
    entries.push_back(node);
  }
  return entries;
}

// A README may open with a rule and prose, which is no concern of ours unless it speaks of configs.
YAML::Node section(const char* key, const std::string& readme, const std::string& yaml) {
  for (const std::string& text : {with_line_feeds(yaml), std::string(front_matter(with_line_feeds(readme)))}) {
    if (text.find(key) == std::string::npos) continue;
    if (const YAML::Node found = member(YAML::Load(text), key); !found.IsNull()) return found;
  }
  return YAML::Node(YAML::NodeType::Null);
}

// Python's names for encodings are iconv's, but for these.
std::string iconv_name(const std::string& encoding) {
  std::string name = absl::AsciiStrToLower(encoding);
  std::ranges::replace(name, '_', '-');
  if (name == "utf-8" || name == "utf8" || name == "utf-8-sig") return "";
  if (name.starts_with("latin-")) name.erase(name.find('-'), 1);
  if (name.ends_with("-le") || name.ends_with("-be")) name.erase(name.rfind('-'), 1);
  return name;
}

Splits patterns_in(const YAML::Node& data_files) {
  Splits splits;
  size_t count = 0;
  for (const YAML::Node& entry : one_or_list(data_files)) {
    const std::string split = text_of(entry, "split");
    if (entry.IsMap() && (split.empty() || member(entry, "path").IsNull() || splits.contains(split)))
      throw YAML::Exception(entry.Mark(), "each entry of data_files needs a split of its own and a path");
    Paths& patterns = splits[split];
    for (const YAML::Node& path : one_or_list(entry.IsMap() ? member(entry, "path") : entry)) {
      if (++count > kMostPatterns) throw YAML::Exception(entry.Mark(), "data_files has too many paths");
      patterns.push_back(path.as<std::string>());
    }
  }
  if (splits.size() > 1 && splits.contains(""))
    throw YAML::Exception(data_files.Mark(), "some entries of data_files name a split and some do not");
  return splits;
}

void check_parameters(const YAML::Node& config, const std::string& origin) {
  const auto refuse = [&](const char* key) {
    return InputError(
        "{}: the card sets {} for the config {}, which is not offered; save the rows with `datasets`, or name the "
        "files to read them without the card",
        origin, key, text_of(config, "config_name"));
  };
  for (const auto& [key, harmless] : kParametersNotOffered) {
    const YAML::Node value = config[key];
    if (!value.IsDefined()) continue;
    const std::string text = value.IsScalar() ? absl::AsciiStrToLower(value.Scalar()) : "";
    // A null header is none at all.
    const bool is_default = std::string_view(key) == "header" ? text == "0" : value.IsNull();
    if (!is_default && (text.empty() || text != harmless)) throw refuse(key);
  }
  if (text_of(config, "sample_by") == "paragraph") throw refuse("sample_by");
  for (const char* key : {"sep", "delimiter"}) {
    if (unescaped(text_of(config, key)).size() > 1) throw refuse(key);
  }
}

DatasetConfig config_from(const YAML::Node& config, const std::string& origin) {
  check_parameters(config, origin);
  const std::string delimiter = text_of(config, "delimiter");
  return {.name = text_of(config, "config_name"),
          .folder = text_of(config, "data_dir"),
          .patterns = patterns_in(member(config, "data_files")),
          .delimiter = delimiter.empty() ? text_of(config, "sep") : delimiter,
          .encoding = iconv_name(text_of(config, "encoding")),
          .has_lines = text_of(config, "sample_by") == "line"};
}

Names names_of(const std::vector<YAML::Node>& entries) {
  Names names;
  for (const YAML::Node& entry : entries) {
    const std::string name = entry.IsScalar() ? entry.Scalar() : text_of(entry, "config_name");
    names.push_back(name.empty() ? "default" : name);
  }
  return names;
}

[[noreturn]] void ask_for_subset(const Names& names, const std::string& origin) {
  throw InputError("{} has the configs {}; choose one with data.subset", origin, examples(names));
}

// Those that `subset` names, or without one the defaults.
std::vector<size_t> configs_meant(const std::vector<YAML::Node>& configs, const Names& described,
                                  const std::string& subset) {
  const Names names = names_of(configs);
  const auto all_that = [&](const auto& passes) {
    std::vector<size_t> found;
    std::ranges::copy_if(std::views::iota(size_t{0}, names.size()), std::back_inserter(found), passes);
    return found;
  };
  std::vector<size_t> found;
  if (subset.empty()) {
    found = all_that([&](size_t i) {
      return names.size() == 1 || names[i] == "default" || member(configs[i], "default").as<bool>(false);
    });
    if (found.empty()) found = all_that([&](size_t i) { return described == Names{names[i]}; });
  } else {
    found = all_that([&](size_t i) { return names[i] == subset; });
    if (found.empty()) found = all_that([&](size_t i) { return text_of(configs[i], "data_dir") == subset; });
  }
  return found;
}

size_t choose(const std::vector<YAML::Node>& configs, const Names& described, const std::string& subset,
              const std::string& origin) {
  const std::vector<size_t> found = configs_meant(configs, described, subset);
  if (found.size() == 1) return found.front();
  const Names names = names_of(configs);
  if (subset.empty()) ask_for_subset(names, origin);
  throw InputError("data.subset is {}, but the configs of {} are {}; choose one", subset, origin, examples(names));
}

[[noreturn]] void refuse_card(const YAML::Exception& error, const std::string& origin) {
  throw InputError("{}: cannot read line {} of the card's metadata ({}); repair it, or name the files", origin,
                   std::max(error.mark.line, 0) + 1, error.msg);
}

}  // namespace

DatasetCard DatasetCard::parse(const std::string& readme, const std::string& yaml, const std::string& subset,
                               const std::string& origin) {
  std::string both = readme + yaml;
  if (std::erase(both, '\0') > 0 && both.find("configs") != std::string::npos)
    throw InputError("{}: the card is not UTF-8; save it as UTF-8", origin);
  try {
    const std::vector<YAML::Node> configs = one_or_list(section("configs", readme, yaml));
    const Names described = names_of(one_or_list(section("dataset_info", readme, yaml)));
    if (std::ranges::any_of(configs, [](const YAML::Node& config) { return config.IsMap(); })) {
      for (const YAML::Node& config : configs) {
        if (text_of(config, "config_name").empty()) throw YAML::Exception(config.Mark(), "a config has no config_name");
      }
      return {.config = config_from(configs[choose(configs, described, subset, origin)], origin)};
    }
    // Cards from the time of loading scripts only name the configs.
    const Names names = configs.empty() ? described : names_of(configs);
    if (names.size() > 1 && subset.empty()) ask_for_subset(names, origin);
    return {.bare_names = names};
  } catch (const YAML::Exception& error) {
    refuse_card(error, origin);
  }
}

std::pair<Names, std::string> DatasetCard::config_names(const std::string& readme, const std::string& yaml,
                                                        const std::string& origin) {
  try {
    const std::vector<YAML::Node> configs = one_or_list(section("configs", readme, yaml));
    const Names described = names_of(one_or_list(section("dataset_info", readme, yaml)));
    const Names names = configs.empty() ? described : names_of(configs);
    const std::vector<size_t> usual = configs_meant(configs, described, "");
    return {names, usual.size() == 1 ? names[usual.front()] : ""};
  } catch (const YAML::Exception& error) {
    refuse_card(error, origin);
  }
}

}  // namespace shardtune::data
