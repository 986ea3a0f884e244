#include "data/text_decoder.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "base/error.h"
#include "data/text_tools.h"
#include "text/tokenizer/unicode.h"

namespace shardtune::data {
namespace {

using namespace std::string_view_literals;

constexpr const char* kUtf8 = "UTF-8";
constexpr const char* kWindows = "Windows-1252";
constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";
constexpr size_t kLongestCharacter = 4;
constexpr ptrdiff_t kEnoughToTell = 4096;

bool is_high(unsigned char byte) { return byte >= 0x80; }

std::string encoding_shown_by(std::string_view start) {
  constexpr std::array<std::pair<std::string_view, const char*>, 5> kMarks = {{{kUtf8Mark, kUtf8},
                                                                               {"\xff\xfe\0\0"sv, "UTF-32LE"},
                                                                               {"\0\0\xfe\xff"sv, "UTF-32BE"},
                                                                               {"\xff\xfe", "UTF-16LE"},
                                                                               {"\xfe\xff", "UTF-16BE"}}};
  for (const auto& [mark, encoding] : kMarks) {
    if (start.starts_with(mark)) return encoding;
  }
  if (start.size() < 4 || (start[0] == 0) != (start[2] == 0) || (start[1] == 0) != (start[3] == 0)) return "";
  if ((start[0] == 0) == (start[1] == 0)) return "";
  return start[0] == 0 ? "UTF-16BE" : "UTF-16LE";
}

// Where `bytes` stop looking like Windows-1252: at the UTF-8 of an accent, a dash or an emoji, or at a word with no
// ASCII in it, as in the code pages of other scripts.
size_t length_like_windows(std::string_view bytes) {
  constexpr size_t kLongestRun = 4;
  size_t run = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    const unsigned char byte = bytes[i];
    const unsigned char next = i + 1 < bytes.size() ? bytes[i + 1] : 0;
    run = byte > 0xa0 ? run + 1 : 0;
    const bool is_utf8_lead = ((byte == 0xc2 || byte == 0xc3) && next >= 0x80 && next < 0xc0) ||
                              (byte == 0xe2 && next == 0x80) || (byte == 0xf0 && next == 0x9f);
    if (is_utf8_lead || run > kLongestRun) return i;
  }
  return bytes.size();
}

// A few damaged bytes do not make a file of UTF-8 another encoding.
bool is_mostly_utf8(std::string_view bytes) {
  int64_t balance = 0;
  while (!bytes.empty()) {
    const size_t valid = text::tokenizer::valid_utf8_length(bytes);
    balance += std::ranges::count_if(bytes.substr(0, valid), is_high) - (valid < bytes.size() ? 1 : 0);
    bytes.remove_prefix(std::min(valid + 1, bytes.size()));
  }
  return balance > 0;
}

}  // namespace

TextDecoder::TextDecoder(const std::string& encoding) {
  if (!encoding.empty()) use(encoding);
}

void TextDecoder::use(const std::string& encoding) {
  encoding_ = encoding;
  std::string name = lower_case(encoding);
  std::erase_if(name, [](char c) { return c == '-' || c == '_'; });
  if (name == "utf8" || name == "utf8sig") return;
  // Python's name for it, which iconv lacks.
  iconv_t converter = iconv_open(kUtf8, name == "latin1" ? "ISO-8859-1" : encoding.c_str());
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    throw InputError("data.encoding is {}, which is not known; give a name such as utf-8, windows-1251 or shift_jis",
                     excerpt(encoding));
  }
  converter_.reset(converter, iconv_close);
}

void TextDecoder::decode(std::string_view block, std::string& text) {
  pending_ += block;
  if (encoding_.empty() && is_at_start_ && !encoding_shown_by(pending_).empty()) use(encoding_shown_by(pending_));
  if (const auto first = std::ranges::find_if(pending_, is_high); encoding_.empty() && first != pending_.end()) {
    if (!block.empty() && pending_.end() - first < kEnoughToTell) return;
    // A character that the block cuts in two is no evidence.
    const auto last_ascii = std::find_if_not(pending_.rbegin(), pending_.rend(), is_high);
    has_guessed_ =
        !is_mostly_utf8(pending_) && (block.empty() || !is_mostly_utf8({pending_.begin(), last_ascii.base()}));
    use(has_guessed_ ? kWindows : kUtf8);
  }
  const size_t before = text.size();
  converter_ ? convert(block.empty(), text) : void(text += std::exchange(pending_, {}));
  if (std::exchange(is_at_start_, false) && std::string_view(text).substr(before).starts_with(kUtf8Mark))
    text.erase(before, kUtf8Mark.size());
}

void TextDecoder::convert(bool is_last, std::string& text) {
  const size_t usable = has_guessed_ ? length_like_windows(pending_) : pending_.size();
  char* in = pending_.data();
  size_t in_left = usable;
  size_t out_left = kLongestCharacter * usable;
  text.resize(text.size() + out_left);
  char* out = text.data() + text.size() - out_left;
  const bool stopped = iconv(converter_.get(), &in, &in_left, &out, &out_left) == static_cast<size_t>(-1);
  const bool awaits_more = stopped && errno == EINVAL && !is_last;
  text.resize(text.size() - out_left);
  pending_.erase(0, usable - in_left);
  if (pending_.empty() || awaits_more) return;
  if (!has_guessed_) throw InputError("the text is not valid {}; name the right one with data.encoding", encoding_);
  throw InputError(
      "the file is not in UTF-8, and this line does not look like Windows-1252; save the file as UTF-8, or name its "
      "encoding, as in data.encoding=windows-1251");
}

}  // namespace shardtune::data
