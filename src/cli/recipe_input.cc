#include "cli/recipe_input.h"

#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/log.h"
#include "base/wrap.h"
#include "launch/device.h"
#include "ops/gpu.h"

namespace shardtune::cli {

recipe::foreign::Imported import_words(std::span<const std::string> words, int ranks, const std::string& tune_recipe) {
  std::error_code unreadable;
  const bool has_file = !words.empty() && (!tune_recipe.empty() || words.front().find('=') == std::string::npos ||
                                           fs::is_regular_file(words.front(), unreadable));
  if (has_file && words.front().empty()) throw InputError("the recipe's name is empty; name a file, or leave it out");
  recipe::foreign::Imported imported = recipe::foreign::import_recipe(
      {has_file ? words.front() : "", words.subspan(has_file ? 1 : 0), ranks, tune_recipe});
  if (!imported.report.findings.empty()) log::summary("{}", imported.report.summary());
  for (const std::string& warning : imported.report.warnings()) log::summary("warning: {}", warning);
  return imported;
}

recipe::Recipe recipe_for(std::span<const std::string> words, launch::LaunchFlags& flags, int ranks,
                          const std::string& tune_recipe) {
  const recipe::foreign::Imported imported = import_words(words, ranks, tune_recipe);
  if (!imported.wants_gpus) return imported.recipe;
  if (launch::resolve_device(imported.recipe.device) == recipe::Device::kCpu) {
    if (!imported.recipe.device)
      log::warn("the recipe asks for a GPU, but runs on the CPU: {}", ops::find_gpus().why_none);
  } else if (imported.listed_gpus > 0 && ranks == 1 && !flags.ranks_per_host && !flags.local_replicas) {
    // With none here, this is a plan for another machine.
    const int present = ops::find_gpus().count;
    flags.ranks_per_host = present > 0 ? std::min(imported.listed_gpus, present) : imported.listed_gpus;
  }
  return imported.recipe;
}

std::string notes_as_comments(const recipe::foreign::Report& report) {
  constexpr std::string_view kMargin = "#       ";
  std::vector<std::string> lines = absl::StrSplit(report.as_comments(), '\n');
  for (std::string& line : lines) {
    // A key and the first word of its value may be too long together.
    const size_t equals = line.find('=');
    const bool is_long = equals != std::string::npos && std::min(line.find(' ', equals), line.size()) > kLineWidth;
    line = is_long ? line.substr(0, equals + 1) + "\n" +
                         wrap_clauses(std::string(kMargin) + line.substr(equals + 1), kMargin)
                   : wrap_clauses(line, kMargin);
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace shardtune::cli
