#include <arrow/util/key_value_metadata.h>
#include <parquet/arrow/reader.h>
#include <parquet/schema.h>

#include <algorithm>
#include <set>
#include <utility>

#include "data/read/arrow/arrow_library.h"
#include "data/read/arrow/arrow_rows.h"
#include "data/read/row_limits.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

// Few, as a batch is decoded before the size of its rows is known.
constexpr int64_t kRowsPerBatch = 16;
constexpr int64_t kBufferBytes = 64 << 10;

void check_ending(const DataFile& file) {
  const std::string ending = ending_of(file, 4);
  if (ending == "PARE") throw InputError("the Parquet file is encrypted; decrypt it");
  if (ending == "PAR1" && file.bytes >= 12) return;
  throw InputError(
      "the file does not end as Parquet does, so it is cut short, a Git LFS pointer or of another type; fetch it "
      "again");
}

class ParquetTable final : public ArrowRows {
 public:
  explicit ParquetTable(const DataFile& file) : ArrowRows(file, "Parquet") {
    check_ending(file);
    // By default a whole row group is held, and a file may be just one.
    parquet::ReaderProperties pages(memory());
    pages.enable_buffered_stream();
    pages.set_buffer_size(kBufferBytes);
    // Parquet numbers row groups in 16 bits. This also bounds the schema, into which Arrow recurses with no limit.
    pages.set_thrift_container_size_limit(kLongestThriftList);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches(/*use_threads=*/false);
    batches.set_pre_buffer(false);
    batches.set_batch_size(kRowsPerBatch);
    batches.set_arrow_extensions_enabled(true);  // Columns of JSON.

    parquet::arrow::FileReaderBuilder builder;
    check([&] { return builder.OpenFile(file.path, /*memory_map=*/false, pages); });
    const parquet::FileMetaData& description = *builder.raw_reader()->metadata();
    if (description.is_encryption_algorithm_set()) throw InputError("the Parquet file is encrypted; decrypt it");
    if (std::cmp_greater(description.num_columns(), kMaxKeys))
      throw InputError("there are over {} columns; leave some out", kMaxKeys);
    check_names_and_depth(*description.schema()->group_node(), 0);
    if (description.num_columns() == 0) return;
    for (int i = 0; i < description.num_row_groups(); ++i)
      rows_promised_ += static_cast<double>(description.RowGroup(i)->num_rows());
    learn_features(description.key_value_metadata().get());
    // Without the writer's own types, a category, a view or a large list comes as plain text or a plain list.
    if (const auto notes = std::const_pointer_cast<arrow::KeyValueMetadata>(description.key_value_metadata())) {
      while (notes->Delete("ARROW:schema").ok()) continue;
    }
    file_ = checked([&] { return builder.memory_pool(memory())->properties(batches)->Build(); });
    batches_ = checked([&] { return file_->GetRecordBatchReader(); });
  }

  double share_read() const override { return static_cast<double>(rows_read()) / std::max(rows_promised_, 1.0); }

 private:
  void check_names_and_depth(const parquet::schema::Node& node, size_t depth) const {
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

  std::shared_ptr<arrow::RecordBatch> next_batch() override {
    std::shared_ptr<arrow::RecordBatch> batch = batches_ ? checked([&] { return batches_->Next(); }) : nullptr;
    if (batch) check([&] { return batch->Validate(); });
    if (!batch && static_cast<double>(rows_read()) < rows_promised_) refuse_damage("its rows end too soon");
    if (!batch) batches_.reset();
    return batch;
  }

  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  double rows_promised_ = 0;  // A damaged file's would overflow an integer.
};

}  // namespace

std::unique_ptr<Table> open_parquet(const DataFile& file) {
  return at_place({file.name}, [&] { return std::make_unique<ParquetTable>(file); });
}

}  // namespace shardtune::data
