#include <algorithm>

#include "base/random.h"
#include "data/audit/record_sorter.h"
#include "data/read/table.h"
#include "support/support.h"

namespace shardtune::data {
namespace {

TEST(RecordSorter, GivesWhatASortInMemoryDoesForAnyLengthOfRun) {
  const testing::ScratchFolder folder;
  setenv("SHARDTUNE_TOKEN_CACHE", folder.path().c_str(), 1);
  const RandomStream random(1);
  for (const int64_t count : {0, 1, 200, 1001}) {
    std::vector<Record> records;
    records.reserve(count);
    for (int64_t i = 0; i < count; ++i)
      records.push_back({.key = random.bits(2 * i) % 50, .value = random.bits(2 * i + 1) % 3, .index = i});
    std::vector<Record> expected = records;
    std::ranges::sort(expected);
    for (const int64_t run_length : {1, 100, 200, 5000}) {
      RecordSorter sorter(run_length);
      for (const Record& record : records) sorter.add(record);
      std::vector<Record> sorted;
      sorter.drain([&](const Record& record) { sorted.push_back(record); });
      EXPECT_TRUE(sorted == expected) << count << " in runs of " << run_length;
    }
  }
  unsetenv("SHARDTUNE_TOKEN_CACHE");
}

TEST(RowNumbering, AddsTheRowOnceLinesNoLongerCountRows) {
  const auto texts = [](const std::vector<std::pair<int64_t, int64_t>>& places) {
    RowNumbering numbering;
    std::string all;
    for (const auto& [line, row] : places) all += numbering.next({.line = line, .row = row}).text() + ";";
    return all;
  };
  EXPECT_EQ(texts({{2, 1}, {4, 3}, {7, 4}}), "line 2;line 4;line 7 (row 4);");  // A CSV file.
  EXPECT_EQ(texts({{1, 0}, {1, 0}}), "line 1;line 1 (row 2);");                 // A JSON array on one line.
  EXPECT_EQ(texts({{0, 3}, {0, 5}}), "row 3;row 5;");                           // A workbook.
}

}  // namespace
}  // namespace shardtune::data
