#include "base/wrap.h"

#include <algorithm>
#include <array>
#include <vector>

namespace shardtune {
namespace {

// The marks beside which a space may become a break, from the best to the worst. The last is any space.
constexpr std::array<char, 5> kBreakMarks = {';', ':', ',', '(', '\0'};

size_t columns_of(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0) != 0x80; });
}

// What is in brackets counts as one clause.
std::vector<std::string_view> split_at_mark(std::string_view text, char mark) {
  std::vector<std::string_view> pieces;
  size_t start = 0;
  int depth = 0;
  for (size_t i = 1; i < text.size(); ++i) {
    depth += text[i - 1] == '(' ? 1 : text[i - 1] == ')' && depth > 0 ? -1 : 0;
    if (text[i] != ' ' || text[i - 1] == ' ') continue;
    const bool is_at_mark = mark == '(' ? text.substr(i).starts_with(" (") : text[i - 1] == mark;
    if (mark != '\0' && (!is_at_mark || depth > 0)) continue;
    pieces.push_back(text.substr(start, i - start));
    start = i + 1;
  }
  pieces.push_back(text.substr(start));
  return pieces;
}

class LineFiller {
 public:
  LineFiller(std::string_view margin, std::string_view line_end) : margin_(margin), line_end_(line_end) {}

  void add(std::string_view piece) {
    const bool is_first = text_.empty();
    const bool fits_here = column_ + 1 + columns_of(piece) + line_end_.size() <= kLineWidth;
    const bool fits_below = margin_.size() + columns_of(piece) <= kLineWidth;
    if (!is_first && !fits_here && fits_below) {
      text_.append(line_end_).append("\n").append(margin_);
      column_ = margin_.size();
    } else if (!is_first) {
      text_ += ' ';
      ++column_;
    }
    text_ += piece;
    column_ += columns_of(piece);
  }

  // Splits it only as finely as it must, at the first of `marks` that will do.
  void add_split(std::string_view piece, std::span<const char> marks) {
    const size_t start = text_.empty() ? 0 : margin_.size();
    if (marks.empty() || start + columns_of(piece) <= kLineWidth) return add(piece);
    for (const std::string_view part : split_at_mark(piece, marks.front())) add_split(part, marks.subspan(1));
  }

  const std::string& text() const { return text_; }

 private:
  std::string_view margin_;
  std::string_view line_end_;
  std::string text_;
  size_t column_ = 0;
};

}  // namespace

std::string wrap_words(std::string_view line, std::string_view margin) {
  LineFiller lines(margin, "");
  lines.add_split(line, std::span(kBreakMarks).last(1));
  return lines.text();
}

std::string wrap_clauses(std::string_view line, std::string_view margin) {
  LineFiller lines(margin, "");
  lines.add_split(line, kBreakMarks);
  return lines.text();
}

std::string wrap_command(std::span<const std::string> parts) {
  LineFiller lines("  ", " \\");
  for (const std::string& part : parts) lines.add(part);
  return lines.text();
}

}  // namespace shardtune
