#pragma once

#include <memory>

#include "data/read/table.h"

// Arrow is over fifty libraries, or pip's pyarrow, and only its own files and Parquet need it. So this folder is built
// into libshardtune_arrow.so, which is loaded for the first such file.
namespace shardtune::data {

std::unique_ptr<Table> open_parquet(const DataFile& file);
std::unique_ptr<Table> open_arrow(const DataFile& file);  // An IPC file or stream, as datasets' save_to_disk writes.

struct ArrowReaders {
  decltype(&open_parquet) parquet;
  decltype(&open_arrow) arrow;
};
extern "C" [[gnu::visibility("default")]] const ArrowReaders shardtune_arrow_readers;

}  // namespace shardtune::data
