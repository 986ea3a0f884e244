#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "text/tokenizer.h"
#include "text/tokenizer/unicode.h"

namespace shardtune::text::tokenizer {

inline std::string_view slice(std::string_view text, TextSpan span) {
  return text.substr(span.begin, span.end - span.begin);
}

// Each step of a pipeline can multiply a text's length. Real ones stay far below this: NFKD's worst is 11 times.
inline size_t room_for(size_t bytes) { return 64 * bytes + 4096; }

inline void check_room(size_t bytes, size_t room) {
  if (bytes <= room) return;
  throw InputError("the steps in tokenizer.json make a text over 64 times as long; repair the file or fetch it again");
}

// Text on its way through the pipeline. If it is tracked, each byte knows the characters of the input that it came
// from; if not, every origin reads as empty and costs nothing.
class TrackedText {
 public:
  // The part `span` of the input.
  TrackedText(std::string_view input, TextSpan span, bool tracked)
      : text_(slice(input, span)), tracked_(tracked), room_(room_for(text_.size())) {
    if (!tracked_) return;
    origins_.reserve(text_.size());
    for_each_character(text_, [&](const Character& character) {
      const TextSpan origin{span.begin + character.begin, span.begin + character.end};
      for (size_t at = character.begin; at < character.end; ++at) origins_.push_back(origin);
    });
  }

  // An empty text in which to write a changed copy of this one.
  TrackedText blank() const {
    TrackedText copy = empty();
    copy.text_.reserve(text_.size());
    copy.origins_.reserve(origins_.size());
    return copy;
  }

  std::string_view view() const { return text_; }
  size_t size() const { return text_.size(); }

  // Where the bytes `span` came from. `span` is not empty.
  TextSpan origin(TextSpan span) const {
    return tracked_ ? TextSpan{origins_[span.begin].begin, origins_[span.end - 1].end} : TextSpan{};
  }
  TextSpan origin(size_t byte) const { return origin({byte, byte + 1}); }

  void append(std::string_view text, TextSpan origin) {
    check_room(text_.size() + text.size(), room_);
    for (const char byte : text) text_.push_back(byte);
    if (tracked_) origins_.resize(text_.size(), origin);
  }

  void append_from(const TrackedText& source, TextSpan span) {
    text_ += slice(source.text_, span);
    if (!tracked_) return;
    origins_.insert(origins_.end(), source.origins_.begin() + span.begin, source.origins_.begin() + span.end);
  }

  TrackedText part(TextSpan span) const {
    TrackedText copy = empty();
    copy.append_from(*this, span);
    return copy;
  }

 private:
  TrackedText empty() const {
    TrackedText copy({}, {}, tracked_);
    copy.room_ = room_;
    return copy;
  }

  std::string text_;
  std::vector<TextSpan> origins_;
  bool tracked_;
  size_t room_;
};

}  // namespace shardtune::text::tokenizer
