#pragma once

#include "data/encode/chat_format.h"
#include "data/sources/mix.h"
#include "data/store/sample_file.h"

namespace shardtune::data {

// Which rows of its `files` the source's split takes. A slice has them all counted first.
Split::Rows rows_wanted(const Source& source, std::span<const DataFile> files, const DataOptions& options);

// The samples of the parts' files, from the cache or else read and tokenised into it. Throws an InputError that names
// the first bad row.
FileSamples read_samples(std::vector<Part> parts, const ChatFormat& format, int threads);

}  // namespace shardtune::data
