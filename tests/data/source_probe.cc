// source_probe SOURCE SUBSET SPLIT [validation | offer]
// Prints the rows of a source as JSON Lines, or its subsets and splits.
// Exits with 2 for bad input and 1 for any other failure.
#include <cstdio>

#include "data/read/table.h"
#include "data/sources/sources.h"

int main(int argc, char** argv) try {
  using namespace shardtune::data;
  shardtune::expect(argc >= 4, "a source, a subset and a split");
  DataOptions options;
  options.subset = argv[2];
  const bool is_validation = argc > 4 && argv[4] == std::string_view("validation");
  (is_validation ? options.validation : options.train) = {argv[1]};
  (is_validation ? options.validation_split : options.split) = argv[3];
  const Source source = is_validation ? Source::of_validation(options) : Source::of_training(options);
  if (argc > 4 && !is_validation) {
    const Offer offer = source.offer();
    std::puts(
        shardtune::Json{{"subsets", offer.subsets}, {"subset", offer.subset}, {"splits", offer.splits}}.dump().c_str());
    return 0;
  }
  for (const DataFile& file : source.files()) {
    for (const auto table = open_table(file, options); std::optional<Row> row = table->next();)
      std::puts(row->parsed().dump().c_str());
  }
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return dynamic_cast<const shardtune::InputError*>(&error) != nullptr ? 2 : 1;
}
