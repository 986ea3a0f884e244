#include "data/csv_header.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "data/csv_records.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr size_t kMostTitleLines = 20;
constexpr std::string_view kSeparators = ",;\t|";

struct Candidate {
  size_t position = 0;
  char separator = 0;
  int64_t matches = 0;
  int64_t filled = 0;
  bool fits_next = false;  // The record after it is as wide.
};

std::vector<Candidate> first_records(TextStream& text, char separator, std::span<const std::string> wanted) {
  std::vector<Candidate> found;
  size_t previous_width = 0;
  try {
    for (size_t position = 0; found.size() <= kMostTitleLines && text.has(position);) {
      const CsvRecord record = read_csv_record(text, position, {separator, /*skips_spaces=*/true});
      Candidate candidate{std::exchange(position, record.end), separator, 0, record.filled(), /*fits_next=*/true};
      if (record.fault.empty() && candidate.filled == 0) continue;
      for (const std::string& cell : record.cells) candidate.matches += std::ranges::count(wanted, column_key(cell));
      if (!found.empty()) found.back().fits_next = record.fault.empty() && record.cells.size() == previous_width;
      previous_width = record.cells.size();
      if (!record.fault.empty()) candidate.matches = candidate.filled = 0;
      found.push_back(candidate);
    }
  } catch (const InputError&) {
    return found;  // The reader will come to it, if it is a fault with the right separator too.
  }
  return found;
}

std::optional<Candidate> header_among(const std::vector<Candidate>& records) {
  std::optional<Candidate> best;
  int64_t widest_title = 0;
  for (const Candidate& record : records) {
    const bool could_be =
        record.matches > 1 || (record.matches == 1 && (widest_title <= 1 || record.filled > widest_title));
    if (could_be && record.fits_next) return best && best->matches >= record.matches ? best : record;
    if (could_be && !best) best = record;
    widest_title = std::max(widest_title, record.filled);
  }
  return best;
}

}  // namespace

char find_header(TextStream& text, char usual, bool is_given, std::span<const std::string> wanted) {
  const size_t first_end = text.end_of_line(0);
  std::string first_line = lower_case(text.view(0, std::min<size_t>(first_end, 16)));
  std::erase(first_line, '"');
  if (first_line.size() == 5 && first_line.starts_with("sep=")) {
    if (!std::exchange(is_given, true)) usual = first_line.back();
    text.skip(text.after_line_break(first_end));
  }

  // Under a wrong separator, a cell far down may happen to be a wanted name.
  const auto is_better = [](const Candidate& one, const Candidate& other) {
    if (one.position == other.position)
      return std::pair(one.matches, one.fits_next) > std::pair(other.matches, other.fits_next);
    return one.position < other.position ? one.matches >= other.matches : one.matches > other.matches;
  };
  std::optional<Candidate> best;
  Candidate widest{.separator = usual};
  for (const char separator : is_given ? std::string(1, usual) : usual + std::string(kSeparators)) {
    const std::vector<Candidate> records = first_records(text, separator, wanted);
    const std::optional<Candidate> header = header_among(records);
    // No line inside a cell, such as that of a Markdown table, may outdo a header that opens the file.
    if (header && header->fits_next && header->position == records.front().position) {
      best = header;
      break;
    }
    if (header && (!best || is_better(*header, *best))) best = header;
    // With no known name in it, the header serves only to tell the user what the columns are.
    const auto table = std::ranges::find_if(records, [](const Candidate& one) { return one.filled > 1; });
    if (table != records.end() && (widest.filled == 0 || table->position < widest.position)) widest = *table;
  }
  text.skip(best.value_or(widest).position);
  return best.value_or(widest).separator;
}

}  // namespace shardtune::data
