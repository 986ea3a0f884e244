#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "data/parquet/thrift.h"

namespace shardtune::data::parquet {

// A column, or a part of one. Only the fields without children, the leaves, have values in the file.
struct Field {
  enum class Shape { kLeaf, kStruct, kList, kMap };
  enum class Type { kText, kBoolean, kSigned, kUnsigned, kFloat, kOther };

  // The root, whose children are the columns.
  static Field read(const Thrift& elements);

  // A leaf's value, from its bytes. NaN is null, as it stands for a missing value.
  Json value_of(std::string_view bytes) const;

  std::string name;
  Shape shape = Shape::kLeaf;
  std::vector<Field> children;
  bool is_repeated = false;

  // The levels that say that the field is there, and that one more of it begins.
  int definition = 0;
  int repetition = 0;

  size_t first_leaf = 0;
  size_t end_leaf = 0;

  Type type = Type::kOther;
  std::string_view other_type;  // What a kOther holds, as in "a date".
  int width = 0;                // As decode_values takes it.
};

}  // namespace shardtune::data::parquet
