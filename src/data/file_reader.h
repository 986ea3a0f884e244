#pragma once

#include "base/file.h"
#include "data/chat_format.h"
#include "data/columns.h"
#include "data/dataset.h"
#include "data/options.h"

namespace shardtune::data {

struct FileSamples {
  Dataset dataset;  // May be empty.
  Columns columns;
};

// Reads and tokenises a file of any supported type. Throws an InputError that names the first bad row.
FileSamples read_samples(const fs::path& file, const DataOptions& options, const ChatFormat& format, int threads);

}  // namespace shardtune::data
