#pragma once

#include "data/chat_format.h"
#include "data/options.h"
#include "data/sample_file.h"
#include "data/sources.h"

namespace shardtune::data {

// The samples of a source's files, from the cache or else read and tokenised into it. Throws an InputError that names
// the first bad row.
FileSamples read_samples(const Source& source, const DataOptions& options, const ChatFormat& format, int threads);

}  // namespace shardtune::data
