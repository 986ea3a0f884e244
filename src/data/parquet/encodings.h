#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "data/parquet/byte_reader.h"

// How a page stores its levels and values. Each decoder gives one at a time, so that a page that claims to hold very
// many takes no memory for them.
namespace shardtune::data::parquet {

// Runs of one number, mixed with groups of numbers packed into `width` bits each.
class RunDecoder {
 public:
  RunDecoder(std::string_view bytes, int width);
  uint64_t next();

 private:
  ByteReader bytes_;
  int width_;
  uint64_t left_ = 0;
  uint64_t index_ = 0;
  bool is_packed_ = false;
  std::string_view run_;
};

// Gives a value's bytes as the PLAIN encoding has them, valid until the next call.
using ValueDecoder = std::function<std::string_view()>;

constexpr int kPlain = 0;
constexpr int kRuns = 3;

// In bytes, or one of these.
constexpr int kAnyWidth = -1;
constexpr int kOneBit = 0;

// `bytes` and `dictionary` must outlive the decoder.
ValueDecoder decode_values(int64_t encoding, std::string_view bytes, int width,
                           std::span<const std::string_view> dictionary);

}  // namespace shardtune::data::parquet
