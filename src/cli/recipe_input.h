#pragma once

#include <span>
#include <string>

#include "launch/launch.h"
#include "recipe/foreign/import.h"

// A verb's recipe, which may be another tool's.
namespace shardtune::cli {

// `words` are a file, key=value overrides, or the one and then the others. Tells what became of foreign keys.
recipe::foreign::Imported import_words(std::span<const std::string> words, int ranks,
                                       const std::string& tune_recipe = "");

// Likewise for a run with these flags. If they give no ranks, they get one for each GPU that the recipe lists and this
// host has.
recipe::Recipe recipe_for(std::span<const std::string> words, launch::LaunchFlags& flags, int ranks,
                          const std::string& tune_recipe = "");

// What became of each foreign key, wrapped at 80 columns.
std::string notes_as_comments(const recipe::foreign::Report& report);

}  // namespace shardtune::cli
