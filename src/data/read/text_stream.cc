#include "data/read/text_stream.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/quantity.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr int64_t kBlockBytes = 1 << 20;
constexpr size_t kLargeRowBytes = 4 * kBlockBytes;

int64_t count_line_breaks(std::string_view text) {
  int64_t count = std::ranges::count(text, '\n');
  for (size_t at = text.find('\r'); at != std::string_view::npos; at = text.find('\r', at + 1))
    count += text.substr(at).starts_with("\r\n") ? 0 : 1;
  return count;
}

void refuse_other_contents(const DataFile& file, std::string_view start) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kSignatures = {{
      {"PK\x03\x04", "a zip archive or a workbook; unpack it, or end a workbook's name in .xlsx"},
      {"\xd0\xcf\x11\xe0", "an old Excel workbook; save it as .xlsx"},
      {"\xfd\x37zXZ", "compressed with xz; use gzip or zstd, or decompress it"},
      {"PAR1\x15", "Parquet; end its name in .parquet"},
      {"version https://git-lfs.", "a Git LFS pointer, not the data; fetch it with git lfs pull"},
  }};
  for (const auto& [signature, cause_and_fix] : kSignatures) {
    if (start.starts_with(signature)) throw InputError("{} is {}", file.name, cause_and_fix);
  }
}

}  // namespace

TextStream::TextStream(const DataFile& file, const DataOptions& options, bool unify_line_breaks)
    : file_(file), bytes_(file.path), decoder_(options.encoding) {
  refuse_other_contents(file, bytes_.start());
  if (unify_line_breaks && !options.keeps_line_breaks) learn_line_breaks(options);
}

// One LF without a CR shows that the others were meant, and in most files that is the first.
void TextStream::learn_line_breaks(const DataOptions& options) {
  TextStream ahead(file_, options, /*unify_line_breaks=*/false);
  bool has_line_feeds = false;
  for (char previous = 0; ahead.read_block(); ahead.text_.clear()) {
    for (const char c : ahead.text_) {
      if (c == '\n' && previous != '\r') return;
      has_line_feeds |= c == '\n';
      previous = c;
    }
  }
  line_break_ = has_line_feeds ? "\r\n" : "\r";
}

void TextStream::unify(std::string& block) {
  if (line_break_ == "\n") return;
  if (line_break_ == "\r") return void(std::ranges::replace(block, '\r', '\n'));
  if (std::exchange(holds_back_return_, false)) block.insert(0, 1, '\r');
  holds_back_return_ = !has_ended_ && block.ends_with('\r');
  size_t kept = 0;
  for (size_t i = 0; i + (holds_back_return_ ? 1 : 0) < block.size(); ++i) {
    if (block[i] != '\r' || block[i + 1] != '\n') block[kept++] = block[i];
  }
  block.resize(kept);
}

// A fault waits until the reader comes to it, so that the first bad row is the one reported.
bool TextStream::read_block() {
  if (has_ended_ || !fault_.empty()) return false;
  std::string bytes;
  try {
    bytes = bytes_.read(kBlockBytes);
  } catch (const InputError& damage) {
    fault_ = fmt::format("the file is damaged or cut short after here ({}); fetch it again", damage.what());
    return false;
  }
  has_ended_ = bytes.empty();
  std::string block;
  try {
    decoder_.decode(bytes, block);
  } catch (const InputError& error) {
    fault_ = error.what();
  }
  if (const size_t zero = block.find('\0'); zero != std::string::npos) {
    block.resize(zero);
    fault_ =
        "there is a zero byte, so the file is damaged, binary or not UTF-8; save it as UTF-8 text, or name "
        "its encoding with data.encoding";
  }
  unify(block);
  text_.erase(0, std::exchange(begin_, 0));
  text_ += block;
  return true;
}

bool TextStream::reach(size_t position) {
  if (position > kMaxRowBytes) {
    throw InputError("{}: the row is larger than {}; split it, or close a quote or bracket that is left open",
                     place().text(), format_bytes(kMaxRowBytes));
  }
  while (begin_ + position >= text_.size()) {
    if (read_block()) continue;
    if (fault_.empty()) return false;
    throw InputError("{}: {}", place_at(text_.size() - begin_).text(), fault_);
  }
  return true;
}

size_t TextStream::end_of_line(size_t position) {
  while (has(position) && (*this)[position] != '\n' && (*this)[position] != '\r') ++position;
  return position;
}

size_t TextStream::after_line_break(size_t position) {
  if (!has(position)) return position;
  return position + ((*this)[position] == '\r' && has(position + 1) && (*this)[position + 1] == '\n' ? 2 : 1);
}

void TextStream::check_utf8(size_t count) const {
  const size_t valid = utf8_length(view(0, count));
  if (valid < count) throw InputError("{}: {}", place_at(valid).text(), kNotUtf8);
}

void TextStream::refuse_code_fence() {
  if (has(0) && view(0, 3) == "```")
    throw InputError("{}: the file starts with Markdown's ```; remove that line, and the one that closes it",
                     place().text());
}

void TextStream::skip(size_t count) {
  if (count >= kLargeRowBytes) return void(take(count));
  advance(count);
}

// A large row gets the buffer itself, which would otherwise stay as large while the row is tokenised.
std::string TextStream::take(size_t count) {
  if (count < kLargeRowBytes) {
    std::string copy(view(0, count));
    advance(count);
    return copy;
  }
  advance(count);
  std::string row = std::exchange(text_, text_.substr(begin_));
  row.resize(std::exchange(begin_, 0));
  row.erase(0, row.size() - count);
  return row;
}

void TextStream::advance(size_t count) {
  // The two halves of a CRLF count once, at the second.
  const bool splits_break = count > 0 && (*this)[count - 1] == '\r' && has(count) && (*this)[count] == '\n';
  line_ = place_at(splits_break ? count - 1 : count).line;
  begin_ += count;
}

Place TextStream::place_at(size_t position) const {
  return {.file = file_.name, .line = line_ + count_line_breaks(view(0, position))};
}

double TextStream::share_read() const {
  return static_cast<double>(bytes_.stored_bytes_read()) / static_cast<double>(std::max<int64_t>(file_.bytes, 1));
}

}  // namespace shardtune::data
