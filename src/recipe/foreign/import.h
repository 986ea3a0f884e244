#pragma once

#include <span>
#include <string>

#include "recipe/foreign/report.h"
#include "recipe/recipe.h"

// Reads a recipe that may be, or have keys of, another tool's.
namespace shardtune::recipe::foreign {

struct Request {
  std::string file;  // A path, the name of a built-in config, or empty.
  std::span<const std::string> overrides;
  int ranks = 1;            // torchtune and DeepSpeed give the batch of each.
  std::string tune_recipe;  // As `run` names it. The file must then be a config for it.
};

struct Imported {
  Recipe recipe;
  Report report;
  bool wants_gpus = false;  // The file asks for them. `device` is then auto, which is the CPU if there is none.
  int listed_gpus = 0;      // H2O's file also says how many.
};

// Throws InputError, also for a foreign key that is refused.
Imported import_recipe(const Request& request);

}  // namespace shardtune::recipe::foreign
