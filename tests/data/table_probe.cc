// Prints the rows of a data file as JSON Lines, with "unreadable" for a cell that has no spelling as text.
#include <cstdio>

#include "data/table.h"

int main(int /*argc*/, char** argv) try {
  using namespace shardtune::data;
  const DataFile file = DataFile::at(argv[1], argv[1]);
  const auto table = open_table(file, {});
  while (std::optional<Row> row = table->next()) {
    row->parsed();
    for (auto& cell : row->cells) {
      if (cell.is_binary()) cell = "unreadable";
    }
    std::puts(row->cells.dump().c_str());
  }
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return dynamic_cast<const shardtune::InputError*>(&error) != nullptr ? 2 : 1;
}
