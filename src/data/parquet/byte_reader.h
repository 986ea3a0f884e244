#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

#include "base/error.h"

namespace shardtune::data::parquet {

// The bytes do not follow the format.
class Damaged : public InputError {
 public:
  explicit Damaged(std::string_view what)
      : InputError("the Parquet file is damaged ({}); fetch or write it again", what) {}
};

inline void require(bool holds, std::string_view otherwise) {
  if (!holds) throw Damaged(otherwise);
}

template <typename Number>
Number from_bytes(std::string_view bytes) {
  require(bytes.size() == sizeof(Number), "a number has the wrong size");
  Number number;
  bytes.copy(reinterpret_cast<char*>(&number), sizeof(number));
  return number;
}

// Takes values off the front of some bytes, and throws Damaged where they end too soon.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(uint64_t count) {
    require(count <= rest_.size(), "its data ends too soon");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  std::string_view take_with_length() { return take(from_bytes<uint32_t>(take(4))); }
  uint8_t byte() { return take(1).front(); }

  uint64_t varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const uint8_t next = byte();
      value |= uint64_t{next & 0x7fU} << shift;
      if (next < 0x80) return value;
    }
    throw Damaged("a number has no end");
  }
  int64_t zigzag() {
    const uint64_t value = varint();
    return static_cast<int64_t>((value >> 1) ^ -(value & 1));
  }

 private:
  std::string_view rest_;
};

}  // namespace shardtune::data::parquet
