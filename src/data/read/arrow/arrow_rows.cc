#include "data/read/arrow/arrow_rows.h"

#include <arrow/util/key_value_metadata.h>

#include <algorithm>
#include <utility>

#include "base/quantity.h"
#include "data/read/arrow/arrow_cells.h"
#include "data/read/json_row.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr int64_t kMostDecoderBytes = int64_t{2} << 30;

// Null if it is absent.
Json member_of(const Json& object, const std::string& key) { return object.contains(key) ? object.at(key) : Json(); }

}  // namespace

ArrowRows::ArrowRows(const DataFile& file, std::string_view kind)
    : name_(file.name), kind_(kind), memory_(arrow::system_memory_pool(), kMostDecoderBytes) {}

std::optional<Row> ArrowRows::next() {
  const Place place{.file = name_, .row = rows_read_ + 1};
  return at_place(place, [&]() -> std::optional<Row> {
    while (!has_ended_ && !batch_) {
      batch_ = next_batch();
      next_in_batch_ = 0;
      has_ended_ = !batch_;
      if (batch_ && batch_->num_rows() <= 0) batch_.reset();
    }
    if (has_ended_) return std::nullopt;
    Row row{.place = place};
    row.cells = cells_at(*batch_, next_in_batch_, row.bytes);
    ++rows_read_;
    if (++next_in_batch_ == batch_->num_rows()) batch_.reset();
    return row;
  });
}

void ArrowRows::learn_features(const arrow::KeyValueMetadata* notes) {
  const int index = notes == nullptr ? -1 : notes->FindKey("huggingface");
  if (index < 0 || !Json::accept(notes->value(index))) return;
  features_ = member_of(member_of(parse_json_value(notes->value(index)), "info"), "features");
}

std::vector<std::string> ArrowRows::class_names(const std::string& column) const {
  const Json label = member_of(features_, column);
  const Json names = member_of(label, "names");
  const bool has_names = member_of(label, "_type") == "ClassLabel" && names.is_array() &&
                         std::ranges::all_of(names, [](const Json& name) { return name.is_string(); });
  return has_names ? names.get<std::vector<std::string>>() : std::vector<std::string>();
}

void ArrowRows::check(const std::function<arrow::Status()>& call) const {
  arrow::Status status;
  try {
    status = call();
  } catch (const std::exception& error) {
    status = arrow::Status::Invalid(error.what());
  }
  if (status.ok()) return;
  const auto says = [&](std::string_view words) { return status.message().find(words) != std::string::npos; };
  if (status.IsOutOfMemory() || says("Out of memory")) {
    throw InputError("decoding from here takes over {}; write the file with smaller pages, batches and rows",
                     format_bytes(kMostDecoderBytes));
  }
  if (says("Exceeded size limit")) {
    throw InputError("the file is damaged, or has over {} row groups or fields; write it again with fewer",
                     kLongestThriftList);
  }
  refuse_damage(status.message());
}

void ArrowRows::refuse_damage(std::string_view cause) const {
  throw InputError("the {} file is damaged, or of a kind that Arrow cannot read ({:.200?}); fetch or write it again",
                   kind_, trimmed(cause));
}

std::string ending_of(const DataFile& file, int64_t count) {
  std::string ending(std::min(file.bytes, count), '\0');
  File(file.path, File::Mode::kRead)
      .read_at(file.bytes - std::ssize(ending), std::as_writable_bytes(std::span(ending)));
  return ending;
}

}  // namespace shardtune::data
