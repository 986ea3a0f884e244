#include "data/parquet/thrift.h"

#include <algorithm>

namespace shardtune::data::parquet {
namespace {

enum Kind { kStop, kTrue, kFalse, kByte, kI16, kI32, kI64, kDouble, kBinary, kList, kSet, kMap, kStruct };

constexpr int kDeepest = 16;
constexpr int64_t kMostValues = 10'000'000;

class Parser {
 public:
  explicit Parser(ByteReader& bytes) : bytes_(bytes) {}

  Thrift value(int kind, int depth) {
    require(depth < kDeepest && ++values_ < kMostValues, "its description is too large");
    switch (kind) {
      case kTrue:
      case kFalse:
        return {.number = kind == kTrue ? 1 : 0};
      case kByte:
        return {.number = bytes_.byte()};
      case kI16:
      case kI32:
      case kI64:
        return {.number = bytes_.zigzag()};
      case kDouble:
        return {.text = bytes_.take(sizeof(double))};
      case kBinary:
        return {.text = bytes_.take(bytes_.varint())};
      case kList:
      case kSet:
        return list(depth);
      case kStruct:
        return fields(depth);
      default:
        throw Damaged("its description holds an unknown type");
    }
  }

 private:
  Thrift list(int depth) {
    const uint8_t header = bytes_.byte();
    const int kind = header & 0xf;
    Thrift result;
    // A boolean is part of its field's header, but in a list it takes a byte.
    for (uint64_t left = header >> 4 == 0xf ? bytes_.varint() : header >> 4; left > 0; --left)
      result.items.push_back(value(kind == kTrue || kind == kFalse ? kByte : kind, depth + 1));
    return result;
  }

  Thrift fields(int depth) {
    Thrift result;
    int16_t id = 0;
    for (uint8_t header = bytes_.byte(); header != kStop; header = bytes_.byte()) {
      id = static_cast<int16_t>(header >> 4 == 0 ? bytes_.zigzag() : id + (header >> 4));
      result.items.emplace_back(value(header & 0xf, depth + 1)).id = id;
    }
    return result;
  }

  ByteReader& bytes_;
  int64_t values_ = 0;
};

}  // namespace

Thrift Thrift::read(ByteReader& bytes) { return Parser(bytes).value(kStruct, 0); }

const Thrift* Thrift::find(int field) const {
  const auto found = std::ranges::find(items, field, &Thrift::id);
  return found == items.end() ? nullptr : &*found;
}

const Thrift& Thrift::at(int field) const {
  if (const Thrift* found = find(field)) return *found;
  throw Damaged("its description lacks a field");
}

int64_t Thrift::number_or(int field, int64_t fallback) const {
  const Thrift* found = find(field);
  return found == nullptr ? fallback : found->number;
}

int64_t Thrift::count(int field) const {
  require(at(field).number >= 0, "a size is negative");
  return at(field).number;
}

}  // namespace shardtune::data::parquet
