#include "text/tokenizer/normal_form.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <optional>

#include "base/error.h"

// utf8proc's whole-string functions would lose the origins, and sort a run of marks in quadratic time. So it supplies
// the tables, and the three steps of Unicode's annex 15 are taken here.
namespace shardtune::text::tokenizer {
namespace {

struct CodePoint {
  utf8proc_int32_t code;
  int combining_class;  // Zero for a starter.
  TextSpan origin;
};

std::vector<CodePoint> decompose(const TrackedText& text, bool compatible) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  std::vector<CodePoint> points;
  points.reserve(text.size());
  std::array<utf8proc_int32_t, 32> parts{};  // The longest, of U+FDFA, has 18.
  for_each_character(text.view(), [&](const Character& character) {
    const auto code = static_cast<utf8proc_int32_t>(character.code);
    const utf8proc_ssize_t count = utf8proc_decompose_char(code, parts.data(), parts.size(), options, nullptr);
    expect(count >= 0 && count <= std::ssize(parts), "a short decomposition");
    for (const utf8proc_int32_t part : std::span(parts).first(count)) {
      points.push_back({part, utf8proc_get_property(part)->combining_class, text.origin(character.begin)});
    }
  });
  return points;
}

void sort_marks(std::vector<CodePoint>& points) {
  const auto is_starter = [](const CodePoint& point) { return point.combining_class == 0; };
  for (auto end = points.begin(); end != points.end();) {
    const auto begin = std::find_if_not(end, points.end(), is_starter);
    end = std::find_if(begin, points.end(), is_starter);
    const std::span marks(begin, end);
    if (std::ranges::is_sorted(marks, {}, &CodePoint::combining_class)) continue;
    const TextSpan origin{marks.front().origin.begin, marks.back().origin.end};
    std::ranges::stable_sort(marks, {}, &CodePoint::combining_class);
    for (CodePoint& mark : marks) mark.origin = origin;
  }
}

std::optional<utf8proc_int32_t> composite_of(utf8proc_int32_t starter, utf8proc_int32_t next) {
  constexpr utf8proc_int32_t kFirstCombining = 0x300;
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  std::array pair{starter, next};
  if (next < kFirstCombining || utf8proc_normalize_utf32(pair.data(), pair.size(), kOptions) != 1) return std::nullopt;
  return pair[0];
}

void compose(std::vector<CodePoint>& points) {
  size_t kept = 0;
  std::optional<size_t> starter;
  for (const CodePoint point : points) {
    // A mark of the same class or a higher one blocks the way to the starter.
    if (starter && (*starter + 1 == kept || points[kept - 1].combining_class < point.combining_class)) {
      if (const auto composite = composite_of(points[*starter].code, point.code)) {
        points[*starter].code = *composite;
        for (size_t at = *starter; at < kept; ++at) points[at].origin.end = point.origin.end;
        continue;
      }
    }
    if (point.combining_class == 0) starter = kept;
    points[kept++] = point;
  }
  points.resize(kept);
}

}  // namespace

void apply_normal_form(NormalForm form, TrackedText& text) {
  if (is_ascii(text.view())) return;
  std::vector<CodePoint> points = decompose(text, form.compatible);
  sort_marks(points);
  if (form.composed) compose(points);
  text = text.blank();
  for (const CodePoint& point : points) text.append(to_utf8(point.code), point.origin);
}

}  // namespace shardtune::text::tokenizer
