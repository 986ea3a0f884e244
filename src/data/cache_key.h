#pragma once

#include <span>
#include <string>

#include "data/chat_format.h"
#include "data/options.h"
#include "data/sources.h"

namespace shardtune::data {

// A hash of everything that a set's samples and messages depend on: the files' names and contents, the tokenizer and
// template, the options, and this very program.
std::string cache_key(const Source& source, std::span<const DataFile> files, const DataOptions& options,
                      const ChatFormat& format);

}  // namespace shardtune::data
