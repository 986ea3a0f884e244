#include "data/read/arrow/arrow_cells.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/float16.h>

#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/quantity.h"
#include "data/read/cells.h"
#include "data/read/json_row.h"
#include "data/read/row_limits.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr size_t kBytesOfValue = 8;  // What each counts towards a row's size, beside its text.

template <typename Array>
auto value_in(const arrow::Array& array, int64_t index) {
  return static_cast<const Array&>(array).Value(index);
}

// As the JSON parser has it, so that a token id is one in either kind of file.
Json whole_number(int64_t value) { return value < 0 ? Json(value) : Json(static_cast<uint64_t>(value)); }

// NaN stands for a missing value.
Json real_number(double value) {
  if (std::isinf(value)) return unreadable_cell("an infinite number");
  return std::isnan(value) ? Json() : Json(value);
}

Json scalar_in(const arrow::Array& array, int64_t index) {
  using arrow::Type;
  switch (array.type_id()) {
    case Type::BOOL:
      return value_in<arrow::BooleanArray>(array, index);
    case Type::INT8:
      return whole_number(value_in<arrow::Int8Array>(array, index));
    case Type::INT16:
      return whole_number(value_in<arrow::Int16Array>(array, index));
    case Type::INT32:
      return whole_number(value_in<arrow::Int32Array>(array, index));
    case Type::INT64:
      return whole_number(value_in<arrow::Int64Array>(array, index));
    case Type::UINT8:
      return value_in<arrow::UInt8Array>(array, index);
    case Type::UINT16:
      return value_in<arrow::UInt16Array>(array, index);
    case Type::UINT32:
      return value_in<arrow::UInt32Array>(array, index);
    case Type::UINT64:
      return value_in<arrow::UInt64Array>(array, index);
    case Type::HALF_FLOAT:
      return real_number(arrow::util::Float16::FromBits(value_in<arrow::HalfFloatArray>(array, index)).ToDouble());
    case Type::FLOAT:
      return real_number(value_in<arrow::FloatArray>(array, index));
    case Type::DOUBLE:
      return real_number(value_in<arrow::DoubleArray>(array, index));
    case Type::DECIMAL32:
      return static_cast<const arrow::Decimal32Array&>(array).FormatValue(index);
    case Type::DECIMAL64:
      return static_cast<const arrow::Decimal64Array&>(array).FormatValue(index);
    case Type::DECIMAL128:
      return static_cast<const arrow::Decimal128Array&>(array).FormatValue(index);
    case Type::DECIMAL256:
      return static_cast<const arrow::Decimal256Array&>(array).FormatValue(index);
    case Type::DATE32:
    case Type::DATE64:
      return unreadable_cell("a date");
    case Type::TIME32:
    case Type::TIME64:
      return unreadable_cell("a time");
    case Type::TIMESTAMP:
      return unreadable_cell("a timestamp");
    case Type::FIXED_SIZE_BINARY:
      return unreadable_cell("binary data of a fixed length");
    default:
      return unreadable_cell(fmt::format("a value of the type {}", array.type()->name()));
  }
}

// As ISO 8601 has it. Arrow's reader of JSON makes a timestamp in seconds of "2024-05-01", which Parquet stores in
// milliseconds, so the zeros that this adds are left out.
std::string time_in(const arrow::Array& array, int64_t index) {
  std::string text = array.GetScalar(index).ValueOrDie()->ToString();
  if (array.type_id() != arrow::Type::TIMESTAMP) return text;
  if (const size_t point = text.find('.');
      point != std::string::npos && text.find_first_of("123456789", point) == std::string::npos)
    text.erase(point, text.find_first_not_of('0', point + 1) - point);
  if (text.ends_with(" 00:00:00")) text.resize(text.find(' '));
  if (const size_t space = text.find(' '); space != std::string::npos) text[space] = 'T';
  return text;
}

// To datasets, a text that is not JSON is that text.
Json from_json_column(Json cell) {
  if (!cell.is_string()) return cell;
  try {
    return parse_json_value(cell.get_ref<const std::string&>());
  } catch (const InputError&) {
    if (Json::accept(cell.get_ref<const std::string&>())) throw;
    return cell;
  }
}

// Turns the values of one row into JSON, and counts their size.
class CellReader {
 public:
  size_t bytes() const { return bytes_; }

  Json read(const arrow::Array& array, int64_t index) {
    count(kBytesOfValue);
    if (array.IsNull(index)) return nullptr;
    switch (array.type_id()) {
      case arrow::Type::STRING:
      case arrow::Type::BINARY:
        return read_text(value_in<arrow::BinaryArray>(array, index));
      case arrow::Type::LARGE_STRING:
      case arrow::Type::LARGE_BINARY:
        return read_text(value_in<arrow::LargeBinaryArray>(array, index));
      case arrow::Type::STRING_VIEW:
      case arrow::Type::BINARY_VIEW:
        return read_text(static_cast<const arrow::BinaryViewArray&>(array).GetView(index));
      case arrow::Type::LIST:
        return read_list<arrow::ListArray>(array, index);
      case arrow::Type::LARGE_LIST:
        return read_list<arrow::LargeListArray>(array, index);
      case arrow::Type::FIXED_SIZE_LIST:
        return read_list<arrow::FixedSizeListArray>(array, index);
      case arrow::Type::DICTIONARY: {
        const auto& categories = static_cast<const arrow::DictionaryArray&>(array);
        return read(*categories.dictionary(), categories.GetValueIndex(index));
      }
      case arrow::Type::EXTENSION: {
        const auto& extended = static_cast<const arrow::ExtensionArray&>(array);
        Json stored = read(*extended.storage(), index);
        if (extended.extension_type()->extension_name() == "arrow.json") return from_json_column(std::move(stored));
        return stored;
      }
      case arrow::Type::MAP:
        return read_map(static_cast<const arrow::MapArray&>(array), index);
      case arrow::Type::STRUCT:
        return read_struct(static_cast<const arrow::StructArray&>(array), index);
      default:
        return scalar_in(array, index);
    }
  }

 private:
  void count(size_t bytes) {
    bytes_ += bytes;
    if (bytes_ > kMaxRowBytes) throw InputError("the row is larger than {}; split it", format_bytes(kMaxRowBytes));
  }

  Json read_text(std::string_view text) {
    count(text.size());
    return is_utf8(text) ? Json(text) : unreadable_cell("binary data that is not UTF-8");
  }

  // Inside a list or an object, such as a tool's arguments, nothing can tell whether a value is used, so a time is
  // kept.
  Json read_member(const arrow::Array& array, int64_t index) {
    Json value = read(array, index);
    if (value.is_binary() && arrow::is_temporal(array.type_id())) return time_in(array, index);
    return value;
  }

  template <typename Lists>
  Json read_list(const arrow::Array& array, int64_t index) {
    const auto& lists = static_cast<const Lists&>(array);
    Json items = Json::array();
    for (int64_t i = 0; i < lists.value_length(index); ++i) {
      Json item = read_member(*lists.values(), lists.value_offset(index) + i);
      if (item.is_binary() && arrow::is_binary(lists.values()->type_id())) return item;  // A list of files.
      items.push_back(item.is_binary() ? Json() : std::move(item));
    }
    return items;
  }

  Json read_map(const arrow::MapArray& maps, int64_t index) {
    if (std::cmp_greater(maps.value_length(index), kMaxKeys))
      throw InputError("a map has over {} keys; leave some out", kMaxKeys);
    Json object = Json::object();
    for (int64_t i = maps.value_offset(index); i < maps.value_offset(index + 1); ++i) {
      const Json key = read_member(*maps.keys(), i);
      Json value = read_member(*maps.items(), i);
      if (key.is_binary() || value.is_binary() || value.is_null()) continue;
      object[key.is_string() ? key.get<std::string>() : key.dump()] = std::move(value);
    }
    return object;
  }

  // Arrow gives every struct of a column the same keys, where JSON leaves out those without a value. Templates ask
  // whether a message has `tool_calls`, so only its content stays as null. datasets stores an image as its
  // `bytes` and `path`, and the first stays even if unreadable, to show that the row has one.
  Json read_struct(const arrow::StructArray& structs, int64_t index) {
    Json object = Json::object();
    const auto has = [&](const char* name) { return structs.struct_type()->GetFieldIndex(name) >= 0; };
    const auto is_content = [&](const std::string& name) {
      return (name == "content" && has("role")) || (name == "value" && has("from"));
    };
    for (int i = 0; i < structs.num_fields(); ++i) {
      const std::string& name = structs.type()->field(i)->name();
      Json value = read_member(*structs.field(i), index);
      const bool is_kept = value.is_binary() ? name == "bytes" : !value.is_null() || is_content(name);
      if (is_kept) object[name] = std::move(value);
    }
    return object;
  }

  size_t bytes_ = 0;
};

}  // namespace

Json cells_at(const arrow::RecordBatch& batch, int64_t row, size_t& bytes) {
  CellReader reader;
  Json cells = Json::object();
  for (int i = 0; i < batch.num_columns(); ++i) cells[batch.column_name(i)] = reader.read(*batch.column(i), row);
  bytes = reader.bytes();
  return cells;
}

}  // namespace shardtune::data
