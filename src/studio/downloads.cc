#include "studio/downloads.h"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "base/json.h"
#include "data/text_tools.h"
#include "studio/line_log.h"
#include "studio/workspace.h"

namespace shardtune::studio {
namespace {

constexpr int64_t kPieceBytes = 1 << 20;

class ZipWriter {
 public:
  explicit ZipWriter(Sink sink) : sink_(std::move(sink)), archive_(archive_write_new(), archive_write_free) {
    check(archive_write_set_format_zip(archive_.get()));
    // Weights hardly shrink.
    check(archive_write_zip_set_compression_store(archive_.get()));
    check(archive_write_set_bytes_in_last_block(archive_.get(), 1));
    const auto write = [](archive* /*archive*/, void* self, const void* bytes, size_t count) -> la_ssize_t {
      auto& writer = *static_cast<ZipWriter*>(self);
      return writer.sink_({static_cast<const char*>(bytes), count}) ? static_cast<la_ssize_t>(count) : -1;
    };
    check(archive_write_open(archive_.get(), this, nullptr, write, nullptr));
  }

  void add(const fs::path& path, const std::string& name) {
    const File file(path, File::Mode::kRead);
    begin_entry(name, file.size(), modified_at(path).value_or(0));
    for (int64_t start = 0; start < file.size(); start += kPieceBytes) {
      const std::string piece = read_range(file, start, kPieceBytes);
      if (std::ssize(piece) < std::min(kPieceBytes, file.size() - start))
        throw RunError("cannot read {}", path.string());
      check(archive_write_data(archive_.get(), piece.data(), piece.size()));
    }
  }

  void add_text(const std::string& text, const std::string& name) {
    begin_entry(name, std::ssize(text), seconds_now());
    check(archive_write_data(archive_.get(), text.data(), text.size()));
  }

  void finish() { check(archive_write_close(archive_.get())); }

 private:
  void begin_entry(const std::string& name, int64_t bytes, double modified) {
    const std::unique_ptr<archive_entry, decltype(&archive_entry_free)> entry(archive_entry_new(), archive_entry_free);
    archive_entry_set_pathname(entry.get(), name.c_str());
    archive_entry_set_size(entry.get(), bytes);
    archive_entry_set_mode(entry.get(), AE_IFREG | 0644);
    archive_entry_set_mtime(entry.get(), static_cast<time_t>(modified), 0);
    check(archive_write_header(archive_.get(), entry.get()));
  }

  static void check(la_ssize_t status) {
    if (status < 0 && status != ARCHIVE_WARN) throw RunError("the archive could not be sent");
  }

  Sink sink_;
  std::unique_ptr<archive, decltype(&archive_write_free)> archive_;
};

std::string cell_of(const Json& value) {
  if (value.is_null()) return "";
  if (value.is_number()) return value.dump();
  const std::string text = value.is_string() ? value.get<std::string>() : to_text(value);
  const auto starts_with_one_of = [](std::string_view all, std::string_view set) {
    return !all.empty() && set.find(all.front()) != std::string_view::npos;
  };
  std::string cell = starts_with_one_of(text, "\t\r") || starts_with_one_of(data::trimmed(text), "=+-@") ? "\"'" : "\"";
  for (const char c : text) cell.append(c == '"' ? 2 : 1, c);
  return cell + '"';
}

}  // namespace

Response zip_of(const fs::path& folder, const std::string& name, const std::optional<std::string>& card) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file() && !entry.is_symlink()) files.push_back(entry);
  }
  std::ranges::sort(files);
  const auto stream = [=](const Sink& sink) {
    ZipWriter zip(sink);
    for (const fs::path& file : files) zip.add(file, name / file.lexically_relative(folder));
    if (card) zip.add_text(*card, name + "/README.md");
    zip.finish();
  };
  return {.type = "application/zip", .stream = stream};
}

void write_csv(const RowSource& rows, const Sink& sink) {
  Json header = Json::object();
  rows([&](const Json& row) {
    for (const auto& [name, value] : row.items()) header[name] = name;
    return true;
  });
  // Without it, Excel reads the file in the system's own encoding.
  std::string text = "\xEF\xBB\xBF";
  const auto add_line = [&](const Json& row) {
    for (const char* separator = ""; const auto& [name, title] : header.items())
      text += std::exchange(separator, ",") + cell_of(row.value(name, Json()));
    text += "\r\n";
    return std::ssize(text) < kPieceBytes || sink(std::exchange(text, ""));
  };
  add_line(header);
  rows(add_line);
  if (!text.empty()) sink(text);
}

std::string csv_of(const std::vector<Json>& rows) {
  std::string text;
  const auto append = [&](std::string_view piece) {
    text += piece;
    return true;
  };
  write_csv([&](const auto& take) { std::ranges::for_each(rows, take); }, append);
  return text;
}

}  // namespace shardtune::studio
