#include "data/text_file.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardtune::data {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view start;
  std::string_view cause_and_fix;
};

constexpr std::string_view kWide = "UTF-16 or UTF-32 text; save it as UTF-8";
constexpr std::array<Signature, 6> kSignatures = {{
    {"\xff\xfe", kWide},
    {"\xfe\xff", kWide},
    {"\x1f\x8b", "compressed with gzip; decompress it"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd; decompress it"},
    {"PK\x03\x04", "a zip archive or a spreadsheet; export it as CSV"},
    {"PAR1\x15", "Parquet; convert it to JSON Lines or CSV"},
}};

}  // namespace

std::string read_text_file(const fs::path& path) {
  std::string contents = read_file(path);
  for (const auto& [start, cause_and_fix] : kSignatures) {
    if (contents.starts_with(start)) throw InputError("{} is {}", path.string(), cause_and_fix);
  }
  if (const size_t zero = contents.find('\0'); zero != std::string::npos) {
    throw InputError("{}: there is a zero byte, so the file is damaged, binary or UTF-16; save it as UTF-8 text",
                     place_in(path, 1 + count_line_breaks(std::string_view(contents).substr(0, zero))));
  }
  if (contents.starts_with("version https://git-lfs.")) {
    throw InputError("{} is a Git LFS pointer, not the data; fetch it with git lfs pull", path.string());
  }
  if (constexpr auto kByteOrderMark = "\xef\xbb\xbf"sv; contents.starts_with(kByteOrderMark)) {
    contents.erase(0, kByteOrderMark.size());
  }
  return contents;
}

std::string place_in(const fs::path& path, int64_t line) { return fmt::format("{}, line {}", path.string(), line); }

std::string_view take_line(std::string_view& text) {
  const auto end = std::ranges::find_if(text, [](char c) { return c == '\n' || c == '\r'; });
  const std::string_view line(text.begin(), end);
  text.remove_prefix(line.size());
  text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(1, text.size()));
  return line;
}

int64_t count_line_breaks(std::string_view text) {
  int64_t count = 0;
  char previous = 0;
  for (const char c : text) {
    if (c == '\r' || (c == '\n' && previous != '\r')) ++count;
    previous = c;
  }
  return count;
}

}  // namespace shardtune::data
