#include "data/parquet/schema.h"

#include <array>
#include <cmath>
#include <span>

#include "base/json.h"
#include "data/cells.h"
#include "data/parquet/encodings.h"
#include "data/row_limits.h"
#include "data/text_tools.h"

namespace shardtune::data::parquet {
namespace {

using Type = Field::Type;

enum ElementField { kPhysicalType = 1, kRepetition = 3, kName, kChildren, kConvertedType, kLogicalType = 10 };
enum Repetition { kRequired, kOptional, kRepeated };
enum Converted { kMap = 1, kMapEntry, kList, kFirstUnsigned = 11, kLastUnsigned = 14 };

struct Physical {
  Type type;
  int width;
  std::string_view other;
};

constexpr std::array<Physical, 8> kPhysicalTypes = {{{Type::kBoolean, kOneBit},
                                                     {Type::kSigned, 4},
                                                     {Type::kSigned, 8},
                                                     {Type::kOther, 12, "a timestamp"},
                                                     {Type::kFloat, 4},
                                                     {Type::kFloat, 8},
                                                     {Type::kText, kAnyWidth},
                                                     {Type::kOther, 0, "binary data of a fixed length"}}};

// Numbers and bytes that stand for something with no one spelling, by their converted and their logical type.
struct Meaning {
  int converted;
  int logical;
  std::string_view name;
};

constexpr std::array<Meaning, 7> kMeanings = {{{5, 5, "a decimal"},
                                               {6, 6, "a date"},
                                               {7, 7, "a time"},
                                               {8, 7, "a time"},
                                               {9, 8, "a timestamp"},
                                               {10, 8, "a timestamp"},
                                               {20, 13, "BSON"}}};

void describe_leaf(const Thrift& element, Field& field) {
  const int64_t index = element.count(kPhysicalType);
  require(index < std::ssize(kPhysicalTypes), "a column has an unknown type");
  field.type = kPhysicalTypes[index].type;
  field.width = kPhysicalTypes[index].width;
  field.other_type = kPhysicalTypes[index].other;
  const int64_t converted = element.number_or(kConvertedType, -1);
  if (field.type == Type::kSigned && converted >= kFirstUnsigned && converted <= kLastUnsigned)
    field.type = Type::kUnsigned;
  const Thrift* logical = element.find(kLogicalType);
  for (const Meaning& meaning : kMeanings) {
    if (converted != meaning.converted && (logical == nullptr || logical->find(meaning.logical) == nullptr)) continue;
    field.type = Type::kOther;
    field.other_type = meaning.name;
  }
}

// The elements list the tree depth first.
Field take_field(std::span<const Thrift>& elements, const Field& parent, size_t first_leaf, size_t depth) {
  require(!elements.empty(), "its schema ends too soon");
  if (depth > kMaxDepth) throw InputError("a column is nested over {} deep; flatten it", kMaxDepth);
  const Thrift& element = elements.front();
  elements = elements.subspan(1);
  const int64_t repetition = depth == 0 ? int64_t{kRequired} : element.number_or(kRepetition, kRequired);
  Field field{.name = std::string(element.at(kName).text),
              .is_repeated = repetition == kRepeated,
              .definition = parent.definition + (repetition == kRequired ? 0 : 1),
              .repetition = parent.repetition + (repetition == kRepeated ? 1 : 0),
              .first_leaf = first_leaf,
              .end_leaf = first_leaf};
  require(is_utf8(field.name), "a column's name is not text");
  const int64_t children = element.number_or(kChildren, 0);
  if (children <= 0 && depth > 0) {
    describe_leaf(element, field);
    ++field.end_leaf;
    return field;
  }
  for (int64_t i = 0; i < children; ++i) {
    field.end_leaf = field.children.emplace_back(take_field(elements, field, field.end_leaf, depth + 1)).end_leaf;
    if (field.end_leaf > kMaxKeys) throw InputError("there are over {} columns; leave some out", kMaxKeys);
  }
  field.shape = Field::Shape::kStruct;
  if (depth == 0 || children != 1 || !field.children.front().is_repeated) return field;
  const int64_t converted = element.number_or(kConvertedType, -1);
  if (converted == kList) field.shape = Field::Shape::kList;
  if (converted == kMap || converted == kMapEntry) field.shape = Field::Shape::kMap;
  return field;
}

// As the JSON parser has it, so that a token id is one in either kind of file.
Json whole_number(int64_t value) { return value < 0 ? Json(value) : Json(static_cast<uint64_t>(value)); }

}  // namespace

Field Field::read(const Thrift& elements) {
  std::span<const Thrift> rest = elements.items;
  return take_field(rest, {}, 0, 0);
}

Json Field::value_of(std::string_view bytes) const {
  switch (type) {
    case Type::kText:
      return is_utf8(bytes) ? Json(bytes) : unreadable_cell("binary data that is not UTF-8");
    case Type::kBoolean:
      return from_bytes<uint8_t>(bytes) != 0;
    case Type::kSigned:
      return whole_number(width == 4 ? from_bytes<int32_t>(bytes) : from_bytes<int64_t>(bytes));
    case Type::kUnsigned:
      return width == 4 ? from_bytes<uint32_t>(bytes) : from_bytes<uint64_t>(bytes);
    case Type::kFloat: {
      const double number = width == 4 ? from_bytes<float>(bytes) : from_bytes<double>(bytes);
      if (std::isinf(number)) return unreadable_cell("an infinite number");
      return std::isnan(number) ? Json() : Json(number);
    }
    case Type::kOther:
      break;
  }
  return unreadable_cell(other_type);
}

}  // namespace shardtune::data::parquet
