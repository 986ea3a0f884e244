#include <arrow/array.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/util/float16.h>
#include <arrow/util/key_value_metadata.h>
#include <parquet/arrow/reader.h>
#include <parquet/schema.h>

#include <cmath>
#include <set>
#include <tuple>
#include <utility>

#include "base/quantity.h"
#include "data/cells.h"
#include "data/row_limits.h"
#include "data/table.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

// Few, as a batch is decoded before the size of its rows is known.
constexpr int64_t kRowsPerBatch = 16;
constexpr int64_t kBufferBytes = 64 << 10;
constexpr int64_t kMostDecoderBytes = int64_t{2} << 30;
// Parquet numbers row groups in 16 bits. It also bounds the schema, into which Arrow recurses with no limit of its own.
constexpr int32_t kLongestList = 32'767;
constexpr size_t kBytesOfValue = 8;  // What each counts towards a row's size, beside its text.

[[noreturn]] void refuse_damage(std::string_view cause) {
  throw InputError(
      "the Parquet file is damaged, or of a kind that Arrow cannot read ({:.200?}); fetch or write it again",
      trimmed(cause));
}

// Arrow reports some faults by a status and some by an exception.
template <typename Call>
auto checked(const Call& call) {
  auto result = [&]() -> decltype(call()) {
    try {
      return call();
    } catch (const std::exception& error) {
      return arrow::Status::Invalid(error.what());
    }
  }();
  const arrow::Status status = arrow::ToStatus(result);
  if (status.ok()) return result;
  const auto says = [&](std::string_view words) { return status.message().find(words) != std::string::npos; };
  if (status.IsOutOfMemory() || says("Out of memory")) {
    throw InputError("decoding from here takes over {}; write the file with smaller pages and rows",
                     format_bytes(kMostDecoderBytes));
  }
  if (says("Exceeded size limit"))
    throw InputError("the file is damaged, or has over {} row groups or fields; write it again with fewer",
                     kLongestList);
  refuse_damage(status.message());
}

void check_ending(const DataFile& file) {
  std::string ending(std::min<int64_t>(file.bytes, 4), '\0');
  File(file.path, File::Mode::kRead)
      .read_at(file.bytes - std::ssize(ending), std::as_writable_bytes(std::span(ending)));
  if (ending == "PARE") throw InputError("the Parquet file is encrypted; decrypt it");
  if (ending == "PAR1" && file.bytes >= 12) return;
  throw InputError(
      "the file does not end as Parquet does, so it is cut short, a Git LFS pointer or of another type; fetch it "
      "again");
}

void check_names_and_depth(const parquet::schema::Node& node, size_t depth) {
  if (depth > kMaxDepth) throw InputError("a column is nested over {} deep; flatten it", kMaxDepth);
  if (!is_utf8(node.name())) refuse_damage("a column's name is not text");
  if (!node.is_group()) return;
  const auto& group = static_cast<const parquet::schema::GroupNode&>(node);
  std::set<std::string_view> names;
  for (int i = 0; i < group.field_count(); ++i) {
    const std::string& name = group.field(i)->name();
    if (!names.insert(name).second) throw InputError("two columns are called {}; rename one", excerpt(name));
    check_names_and_depth(*group.field(i), depth + 1);
  }
}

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
    case Type::DECIMAL128:
      return static_cast<const arrow::Decimal128Array&>(array).FormatValue(index);
    case Type::DECIMAL256:
      return static_cast<const arrow::Decimal256Array&>(array).FormatValue(index);
    case Type::DATE32:
      return unreadable_cell("a date");
    case Type::TIME32:
    case Type::TIME64:
      return unreadable_cell("a time");
    case Type::TIMESTAMP:
      return unreadable_cell("a timestamp");
    default:
      return unreadable_cell("binary data of a fixed length");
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
      case arrow::Type::LIST:
        return read_list(static_cast<const arrow::ListArray&>(array), index);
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

  Json read_list(const arrow::ListArray& lists, int64_t index) {
    Json items = Json::array();
    for (int64_t i = lists.value_offset(index); i < lists.value_offset(index + 1); ++i) {
      Json item = read(*lists.values(), i);
      items.push_back(item.is_binary() ? Json() : std::move(item));
    }
    return items;
  }

  Json read_map(const arrow::MapArray& maps, int64_t index) {
    if (std::cmp_greater(maps.value_length(index), kMaxKeys))
      throw InputError("a map has over {} keys; leave some out", kMaxKeys);
    Json object = Json::object();
    for (int64_t i = maps.value_offset(index); i < maps.value_offset(index + 1); ++i) {
      const Json key = read(*maps.keys(), i);
      Json value = read(*maps.items(), i);
      if (key.is_binary() || value.is_binary() || value.is_null()) continue;
      object[key.is_string() ? key.get<std::string>() : key.dump()] = std::move(value);
    }
    return object;
  }

  // Parquet gives every struct of a column the same keys, where JSON leaves out those without a value. Templates ask
  // whether a message has `tool_calls`, so only its content stays as null.
  Json read_struct(const arrow::StructArray& structs, int64_t index) {
    Json object = Json::object();
    const auto has = [&](const char* name) { return structs.struct_type()->GetFieldIndex(name) >= 0; };
    const auto is_content = [&](const std::string& name) {
      return (name == "content" && has("role")) || (name == "value" && has("from"));
    };
    for (int i = 0; i < structs.num_fields(); ++i) {
      const std::string& name = structs.type()->field(i)->name();
      Json value = read(*structs.field(i), index);
      if (!value.is_binary() && (!value.is_null() || is_content(name))) object[name] = std::move(value);
    }
    return object;
  }

  size_t bytes_ = 0;
};

class ParquetTable final : public Table {
 public:
  explicit ParquetTable(const DataFile& file) : name_(file.name) {
    at_place({name_}, [&] { open(file); });
  }

  std::optional<Row> next() override {
    const Place place{.file = name_, .row = rows_read_ + 1};
    return at_place(place, [&]() -> std::optional<Row> {
      if (!has_row()) return std::nullopt;
      CellReader reader;
      Json cells = Json::object();
      for (int i = 0; i < batch_->num_columns(); ++i)
        cells[batch_->column_name(i)] = reader.read(*batch_->column(i), next_in_batch_);
      ++next_in_batch_;
      ++rows_read_;
      return Row{.place = place, .cells = std::move(cells), .bytes = reader.bytes()};
    });
  }

  double share_read() const override { return static_cast<double>(rows_read_) / std::max(rows_promised_, 1.0); }

 private:
  void open(const DataFile& file) {
    check_ending(file);
    // By default a whole row group is held, and a file may be just one.
    parquet::ReaderProperties pages(&memory_);
    pages.enable_buffered_stream();
    pages.set_buffer_size(kBufferBytes);
    pages.set_thrift_container_size_limit(kLongestList);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches(/*use_threads=*/false);
    batches.set_pre_buffer(false);
    batches.set_batch_size(kRowsPerBatch);

    parquet::arrow::FileReaderBuilder builder;
    std::ignore = checked([&] { return builder.OpenFile(file.path, /*memory_map=*/false, pages); });
    const parquet::FileMetaData& description = *builder.raw_reader()->metadata();
    if (description.is_encryption_algorithm_set()) throw InputError("the Parquet file is encrypted; decrypt it");
    if (std::cmp_greater(description.num_columns(), kMaxKeys))
      throw InputError("there are over {} columns; leave some out", kMaxKeys);
    check_names_and_depth(*description.schema()->group_node(), 0);
    if (description.num_columns() == 0) return;
    for (int i = 0; i < description.num_row_groups(); ++i)
      rows_promised_ += static_cast<double>(description.RowGroup(i)->num_rows());
    // Without the writer's own types, a category, a view or a large list comes as plain text or a plain list.
    if (const auto notes = std::const_pointer_cast<arrow::KeyValueMetadata>(description.key_value_metadata())) {
      while (notes->Delete("ARROW:schema").ok()) continue;
    }
    file_ = *checked([&] { return builder.memory_pool(&memory_)->properties(batches)->Build(); });
    batches_ = *checked([&] { return file_->GetRecordBatchReader(); });
  }

  bool has_row() {
    while (batches_ && (!batch_ || next_in_batch_ == batch_->num_rows())) {
      batch_.reset();
      batch_ = *checked([&] { return batches_->Next(); });
      next_in_batch_ = 0;
      if (batch_) std::ignore = checked([&] { return batch_->Validate(); });
      if (!batch_) batches_.reset();
    }
    if (!batch_ && static_cast<double>(rows_read_) < rows_promised_) refuse_damage("its rows end too soon");
    return batch_ != nullptr;
  }

  std::string_view name_;
  arrow::CappedMemoryPool memory_{arrow::system_memory_pool(), kMostDecoderBytes};
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  std::shared_ptr<arrow::RecordBatch> batch_;
  int64_t next_in_batch_ = 0;
  int64_t rows_read_ = 0;
  double rows_promised_ = 0;  // A damaged file's would overflow an integer.
};

}  // namespace

std::unique_ptr<Table> open_parquet(const DataFile& file) { return std::make_unique<ParquetTable>(file); }

}  // namespace shardtune::data
