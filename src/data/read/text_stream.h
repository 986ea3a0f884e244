#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "data/options.h"
#include "data/read/byte_stream.h"
#include "data/read/row_limits.h"
#include "data/read/table.h"
#include "data/read/text_decoder.h"

namespace shardtune::data {

constexpr std::string_view kNotUtf8 =
    "the text is not UTF-8; save the file as UTF-8, or name its encoding with data.encoding";

// A file as UTF-8, decompressed and decoded as far as a reader looks ahead. Positions count from the first byte that
// has not been skipped. Errors are InputErrors with the file and line.
class TextStream {
 public:
  // With `unify_line_breaks`, a file whose every line ends in CRLF, or every one in CR, reads as if they ended in LF.
  TextStream(const DataFile& file, const DataOptions& options, bool unify_line_breaks);

  // Whether the text goes on to `position`. Looking further ahead than a row may be long is an error.
  bool has(size_t position) {
    return (position <= kMaxRowBytes && begin_ + position < text_.size()) || reach(position);
  }
  char operator[](size_t position) const { return text_[begin_ + position]; }

  // The length of the text, once `has` has been false.
  size_t available() const { return text_.size() - begin_; }

  // Of bytes that `has` has confirmed, until it is next called.
  std::string_view view(size_t position, size_t count) const {
    return std::string_view(text_).substr(begin_ + position, count);
  }

  // Where the line at `position` ends, and where the one after such an end begins. Lines end in LF, CRLF or CR.
  size_t end_of_line(size_t position);
  size_t after_line_break(size_t position);

  // Throws at the line of the first of `count` bytes that is not UTF-8.
  void check_utf8(size_t count) const;

  // For tables, which get one when they are copied from a chat or a README.
  void refuse_code_fence();

  void skip(size_t count);
  std::string take(size_t count);  // Skips them too.
  Place place() const { return {.file = file_.name, .line = line_}; }
  Place place_at(size_t position) const;

  double share_read() const;

 private:
  bool reach(size_t position);
  bool read_block();
  void advance(size_t count);
  void learn_line_breaks(const DataOptions& options);
  void unify(std::string& block);

  const DataFile& file_;
  ByteStream bytes_;
  TextDecoder decoder_;
  std::string text_;
  size_t begin_ = 0;
  int64_t line_ = 1;
  bool has_ended_ = false;
  std::string fault_;  // Of what follows the text that has been read.

  std::string_view line_break_ = "\n";
  bool holds_back_return_ = false;
};

}  // namespace shardtune::data
