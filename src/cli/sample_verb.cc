#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <memory>

#include "base/error.h"
#include "base/wrap.h"
#include "cli/verbs.h"
#include "data/synthetic/sample_sets.h"

namespace shardtune::cli {
namespace {

std::string list_of_sample_sets() {
  std::string text;
  for (const data::SampleSet& set : data::sample_sets()) {
    std::vector<std::string> words;
    words.reserve(set.settings.size());
    for (const auto& [key, value] : set.settings) words.push_back(fmt::format("{}={}", key, value));
    const std::string margin(10, ' ');
    text += wrap_words(fmt::format("{:10}{}", set.name, set.description), margin) + "\n";
    text += wrap_words(fmt::format("{}{}", margin, fmt::join(words, " ")), margin) + "\n";
  }
  return text;
}

void print_sample_set(const std::string& name) {
  if (name.empty()) return print(list_of_sample_sets());
  if (const data::SampleSet* set = data::find_sample_set(name)) return print(set->csv());
  std::vector<std::string> names;
  for (const data::SampleSet& set : data::sample_sets()) names.push_back(set.name);
  throw InputError("there is no sample data set '{}'; choose one of {}", name, fmt::join(names, ", "));
}

}  // namespace

void add_sample_verb(CLI::App& app) {
  const auto name = std::make_shared<std::string>();
  CLI::App& verb = *app.add_subcommand("sample", "Print a synthetic data set to try, as CSV");
  verb.add_option("name", *name, "Which one. Without it, all are listed, with settings that suit them");
  verb.callback([name] { print_sample_set(*name); });
}

}  // namespace shardtune::cli
