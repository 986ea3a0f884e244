#include <deque>
#include <utility>

#include "base/quantity.h"
#include "data/parquet/column_reader.h"
#include "data/row_limits.h"
#include "data/table.h"

namespace shardtune::data {
namespace {

using parquet::ByteReader;
using parquet::Field;
using parquet::require;
using parquet::Thrift;

enum FileField { kSchema = 2, kRowGroups = 4 };
enum GroupField { kChunks = 1, kRows = 3 };

constexpr int64_t kMagicBytes = 4;
constexpr size_t kBytesOfValue = 8;  // What each counts towards a row's size, beside its text.

std::string read_footer(const File& file) {
  const auto before_end = [&](int64_t distance, int64_t count) {
    std::string bytes(count, '\0');
    file.read_at(file.size() - distance, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  };
  const std::string tail = file.size() < 3 * kMagicBytes ? "" : before_end(2 * kMagicBytes, 2 * kMagicBytes);
  if (tail.ends_with("PARE")) throw InputError("the Parquet file is encrypted; decrypt it");
  if (!tail.ends_with("PAR1")) {
    throw InputError(
        "the file does not end as Parquet does, so it is cut short, a Git LFS pointer or of another type; fetch it "
        "again");
  }
  const int64_t size = parquet::from_bytes<uint32_t>(std::string_view(tail).substr(0, kMagicBytes));
  require(size <= file.size() - 3 * kMagicBytes, "its description is larger than itself");
  return before_end(size + 2 * kMagicBytes, size);
}

// Parquet gives every struct of a column the same keys, where JSON leaves out those without a value. Templates ask
// whether a message has `tool_calls`, so only a content stays as null.
bool is_left_out(const std::string& name, const Json& value) {
  return value.is_binary() || (value.is_null() && name != "content");
}

class ParquetTable final : public Table {
 public:
  explicit ParquetTable(const DataFile& file) : name_(file.name), file_(file.path, File::Mode::kRead) {
    at_place({name_}, [&] {
      footer_ = read_footer(file_);
      ByteReader bytes(footer_);
      description_ = Thrift::read(bytes);
      root_ = Field::read(description_.at(kSchema));
      groups_ = description_.at(kRowGroups).items;
    });
    list_leaves(root_);
  }

  std::optional<Row> next() override {
    const Place place{.file = name_, .row = ++rows_};
    return at_place(place, [&]() -> std::optional<Row> {
      while (left_in_group_ == 0) {
        if (next_group_ == groups_.size() || leaves_.empty()) return std::nullopt;
        start_group(groups_[next_group_++]);
      }
      --left_in_group_;
      row_bytes_ = 0;
      Json cells = Json::object();
      for (const Field& column : root_.children) cells[column.name] = read(column, 0);
      return Row{.place = place, .cells = std::move(cells), .bytes = row_bytes_};
    });
  }

  double share_read() const override {
    const double left = static_cast<double>(left_in_group_) / static_cast<double>(std::max<int64_t>(group_rows_, 1));
    return groups_.empty() ? 1 : (static_cast<double>(next_group_) - left) / static_cast<double>(groups_.size());
  }

 private:
  void list_leaves(const Field& parent) {
    for (const Field& field : parent.children) {
      if (field.shape == Field::Shape::kLeaf) leaves_.push_back(&field);
      list_leaves(field);
    }
  }

  void start_group(const Thrift& group) {
    const std::vector<Thrift>& chunks = group.at(kChunks).items;
    require(chunks.size() == leaves_.size(), "a row group lacks columns");
    readers_.clear();
    for (size_t i = 0; i < chunks.size(); ++i) readers_.emplace_back(file_, *leaves_[i], chunks[i]);
    left_in_group_ = group_rows_ = group.count(kRows);
  }

  std::string_view take(size_t leaf) {
    const std::string_view bytes = readers_[leaf].take();
    row_bytes_ += kBytesOfValue + (leaves_[leaf]->type == Field::Type::kText ? bytes.size() : 0);
    if (row_bytes_ > kMaxRowBytes) throw InputError("the row is larger than {}; split it", format_bytes(kMaxRowBytes));
    return bytes;
  }

  // Any of a field's leaves tells its shape. Where it is absent, each of them has one entry that says so.
  Json read(const Field& field, int parent_definition) {
    parquet::ColumnReader& guide = readers_[field.first_leaf];
    require(guide.definition() >= parent_definition, "its columns disagree");
    if (guide.definition() < field.definition) {
      for (size_t leaf = field.first_leaf; leaf < field.end_leaf; ++leaf) take(leaf);
      return field.is_repeated ? Json::array() : Json();
    }
    if (!field.is_repeated) return read_present(field);
    Json items = Json::array();
    do {
      Json item = read_present(field);
      items.push_back(item.is_binary() ? Json() : std::move(item));
    } while (guide.repetition() == field.repetition);
    return items;
  }

  Json read_present(const Field& field) {
    if (field.shape == Field::Shape::kLeaf) return field.value_of(take(field.first_leaf));
    if (field.shape == Field::Shape::kList) return read_list(field);
    if (field.shape == Field::Shape::kMap) return read_map(field);
    Json object = Json::object();
    for (const Field& child : field.children) {
      Json value = read(child, field.definition);
      if (!is_left_out(child.name, value)) object[child.name] = std::move(value);
    }
    return object;
  }

  // Each item is wrapped in a struct of one field, except as early writers named them.
  Json read_list(const Field& list) {
    const Field& wrapper = list.children.front();
    Json items = read(wrapper, list.definition);
    if (wrapper.shape != Field::Shape::kStruct || wrapper.children.size() != 1 || wrapper.name == "array" ||
        wrapper.name == list.name + "_tuple")
      return items;
    for (Json& item : items) item = item.empty() ? Json() : Json(std::move(item.front()));
    return items;
  }

  Json read_map(const Field& map) {
    Json object = Json::object();
    for (Json& entry : read(map.children.front(), map.definition)) {
      if (!entry.is_object() || entry.size() != 2) continue;
      if (object.size() == kMaxKeys) throw InputError("a map has over {} keys; leave some out", kMaxKeys);
      const Json& key = entry.front();
      object[key.is_string() ? key.get<std::string>() : key.dump()] = std::move(entry.back());
    }
    return object;
  }

  std::string_view name_;
  File file_;
  std::string footer_;
  Thrift description_;
  Field root_;
  std::vector<const Field*> leaves_;
  std::span<const Thrift> groups_;
  size_t next_group_ = 0;
  int64_t group_rows_ = 0;
  int64_t left_in_group_ = 0;
  std::deque<parquet::ColumnReader> readers_;
  int64_t rows_ = 0;
  size_t row_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Table> open_parquet(const DataFile& file) { return std::make_unique<ParquetTable>(file); }

}  // namespace shardtune::data
