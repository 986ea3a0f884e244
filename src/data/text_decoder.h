#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace shardtune::data {

// Turns a file's bytes into UTF-8, a block at a time.
//
// Unless it is named, the encoding is that of the byte-order mark, UTF-16 if every other byte at the start is zero, and
// otherwise UTF-8 or Windows-1252, whichever the first block that is not ASCII is written in.
class TextDecoder {
 public:
  // `encoding` is a name that iconv knows, or empty. Throws an InputError for another.
  explicit TextDecoder(const std::string& encoding);

  // Appends what `block` completes. An empty block ends the file. Throws an InputError at bytes that do not belong to
  // the encoding, with the text before them appended. UTF-8 passes unchecked, so that a reader can name the row.
  void decode(std::string_view block, std::string& text);

  // Whether the file was taken for Windows-1252, for which there is no proof.
  bool has_guessed() const { return has_guessed_; }

 private:
  void use(const std::string& encoding);
  void convert(bool is_last, std::string& text);

  std::string encoding_;             // Empty until it is known.
  std::shared_ptr<void> converter_;  // Null for UTF-8.
  std::string pending_;
  bool is_at_start_ = true;
  bool has_guessed_ = false;
};

}  // namespace shardtune::data
