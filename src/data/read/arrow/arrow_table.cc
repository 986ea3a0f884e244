// Arrow's own files: the stream that datasets' save_to_disk writes, and the form with a footer that is called Feather.
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/type.h>

#include <algorithm>
#include <set>

#include "data/read/arrow/arrow_library.h"
#include "data/read/arrow/arrow_rows.h"
#include "data/read/row_limits.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kEndOfStream = "\xff\xff\xff\xff\0\0\0\0"sv;

class ArrowTable final : public ArrowRows {
 public:
  explicit ArrowTable(const DataFile& file) : ArrowRows(file, "Arrow"), bytes_(file.bytes) {
    const std::string ending = ending_of(file, std::ssize(kEndOfStream));
    const bool has_footer = ending.ends_with("ARROW1");
    // Arrow itself takes a stream that stops between two batches for a whole one.
    if (!has_footer && ending != kEndOfStream) {
      throw InputError(
          "the file does not end as Arrow's do, so it is cut short, a Git LFS pointer or of another type; fetch it "
          "again");
    }
    arrow::ipc::IpcReadOptions options;
    options.memory_pool = memory();
    options.use_threads = false;
    file_ = checked([&] { return arrow::io::ReadableFile::Open(file.path, memory()); });
    if (has_footer) {
      listed_ = checked([&] { return arrow::ipc::RecordBatchFileReader::Open(file_, options); });
    } else {
      stream_ = checked([&] { return arrow::ipc::RecordBatchStreamReader::Open(file_, options); });
    }
    const std::shared_ptr<arrow::Schema> schema = has_footer ? listed_->schema() : stream_->schema();
    check_names(schema->fields());
    learn_features(schema->metadata().get());
  }

  double share_read() const override {
    if (listed_) return static_cast<double>(batches_read_) / std::max(listed_->num_record_batches(), 1);
    return static_cast<double>(file_->Tell().ValueOr(0)) / static_cast<double>(bytes_);
  }

 private:
  void check_names(const arrow::FieldVector& fields) const {
    if (fields.size() > kMaxKeys) throw InputError("there are over {} columns; leave some out", kMaxKeys);
    std::set<std::string_view> names;
    for (const std::shared_ptr<arrow::Field>& field : fields) {
      if (!is_utf8(field->name())) refuse_damage("a column's name is not text");
      if (!names.insert(field->name()).second)
        throw InputError("two columns are called {}; rename one", excerpt(field->name()));
      check_names(field->type()->fields());
    }
  }

  std::shared_ptr<arrow::RecordBatch> next_batch() override {
    if (listed_ && batches_read_ == listed_->num_record_batches()) return nullptr;
    std::shared_ptr<arrow::RecordBatch> batch =
        checked([&] { return listed_ ? listed_->ReadRecordBatch(batches_read_++) : stream_->Next(); });
    // The offsets come straight from the file, and only the full check looks at them.
    if (batch) check([&] { return batch->ValidateFull(); });
    if (!batch && file_->Tell().ValueOr(0) != bytes_) refuse_damage("it goes on after its last batch");
    return batch;
  }

  int64_t bytes_;
  std::shared_ptr<arrow::io::ReadableFile> file_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> listed_;  // One of these two is null.
  std::shared_ptr<arrow::RecordBatchReader> stream_;
  int batches_read_ = 0;
};

}  // namespace

std::unique_ptr<Table> open_arrow(const DataFile& file) {
  return at_place({file.name}, [&] { return std::make_unique<ArrowTable>(file); });
}

}  // namespace shardtune::data
