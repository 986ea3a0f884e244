#include "recipe/foreign/report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "recipe/write.h"

namespace shardtune::recipe::foreign {
namespace {

struct Heading {
  Fate fate;
  std::string_view text;
};

// A recipe with a refused key has no report, only the error.
constexpr std::array<Heading, 5> kHeadings = {{{Fate::kDiffers, "differing"},
                                               {Fate::kUnknown, "unknown"},
                                               {Fate::kHonoured, "honoured"},
                                               {Fate::kOverridden, "overridden"},
                                               {Fate::kNoEffect, "with no effect on the result"}}};

std::string line_of(const Finding& finding) {
  return on_one_line(fmt::format("{}={}: {}", finding.key, finding.value, finding.note));
}

}  // namespace

std::vector<std::string> Report::warnings() const {
  std::vector<std::string> lines;
  for (const Finding& finding : findings) {
    if (finding.fate != Fate::kDiffers && finding.fate != Fate::kUnknown) continue;
    lines.push_back(on_one_line(fmt::format("{}={} {}: {}", finding.key, finding.value,
                                            finding.fate == Fate::kDiffers ? "differs" : "is unknown", finding.note)));
  }
  return lines;
}

std::string Report::summary() const {
  std::vector<std::string> counts;
  for (const Heading& heading : kHeadings) {
    const auto count = std::ranges::count(findings, heading.fate, &Finding::fate);
    if (count > 0) counts.push_back(fmt::format("{} {}", count, heading.text));
  }
  // Neighbours that share a section and a reason are named once.
  std::vector<std::string> idle;
  const Finding* last = nullptr;
  for (const Finding& finding : findings) {
    if (finding.fate != Fate::kNoEffect) continue;
    const std::string section = finding.key.substr(0, finding.key.rfind('.') + 1);
    const auto is_unlike = [&](const Finding& other) {
      return other.key.starts_with(section) && (other.fate != finding.fate || other.note != finding.note);
    };
    if (last != nullptr && last->key.starts_with(section) && std::ranges::none_of(findings, is_unlike)) {
      idle.back() = section.empty() ? idle.back() + ", " + finding.key : section + "*";
    } else {
      idle.push_back(finding.key);
    }
    last = &finding;
  }
  return on_one_line(fmt::format("{}: {}{}", tool.empty() ? "other tools' keys" : tool + "'s keys",
                                 fmt::join(counts, ", "),
                                 idle.empty() ? "" : fmt::format(" ({})", fmt::join(idle, ", "))));
}

std::string Report::as_comments() const {
  std::string text;
  for (const Heading& heading : kHeadings) {
    if (std::ranges::count(findings, heading.fate, &Finding::fate) == 0) continue;
    text += fmt::format("\n# Keys {}:\n", heading.text);
    for (const Finding& finding : findings) {
      if (finding.fate == heading.fate) text += fmt::format("#   {}\n", line_of(finding));
    }
  }
  return text;
}

}  // namespace shardtune::recipe::foreign
