// Prints a recipe as resolved YAML, for the Python tests: recipe_probe FILE [key=value...]
// With --reference instead, prints the tables of docs/recipe.md.
#include <cstdio>
#include <exception>
#include <vector>

#include "recipe/recipe.h"

int main(int argc, char** argv) try {
  namespace recipe = shardtune::recipe;
  if (argc < 2) return 1;
  if (std::string_view(argv[1]) == "--reference") return std::fputs(recipe::keys_reference().c_str(), stdout) < 0;
  const std::vector<std::string> overrides(argv + 2, argv + argc);
  std::fputs(recipe::to_yaml(recipe::read_recipe(argv[1], overrides)).c_str(), stdout);
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 2;
}
