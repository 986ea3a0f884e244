#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/file.h"

namespace shardtune::data {

// A file's bytes from its start, decompressed if they begin as gzip's or zstd's do.
class ByteStream {
 public:
  class Codec;

  explicit ByteStream(const fs::path& path);
  ~ByteStream();

  // The next of them, at most `most`, and none at the end. Throws an InputError with only the cause of any damage.
  std::string read(int64_t most);

  // The first few bytes, as they are stored.
  const std::string& start() const { return start_; }
  int64_t stored_bytes_read() const { return offset_ - std::ssize(unread_); }

 private:
  std::string read_stored(int64_t most);

  File file_;
  int64_t size_;
  int64_t offset_ = 0;
  std::string start_;
  std::unique_ptr<Codec> codec_;
  std::string block_;
  std::string_view unread_;  // The end of `block_`.
};

}  // namespace shardtune::data
