#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "data/parquet/byte_reader.h"

namespace shardtune::data::parquet {

// A value in Thrift's compact protocol, in which a Parquet file describes itself. Fields go by the numbers that
// parquet.thrift gives them.
struct Thrift {
  // Reads a struct, whose texts stay views of the reader's bytes.
  static Thrift read(ByteReader& bytes);

  const Thrift* find(int field) const;
  const Thrift& at(int field) const;  // Throws Damaged.
  int64_t number_or(int field, int64_t fallback) const;
  int64_t count(int field) const;  // A number that must be there, and not negative.

  int id = 0;          // As a field of its struct.
  int64_t number = 0;  // Also a boolean.
  std::string_view text;
  std::vector<Thrift> items;  // Of a list, or the fields of a struct.
};

}  // namespace shardtune::data::parquet
