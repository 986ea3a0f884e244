#include "data/questions.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "base/quantity.h"
#include "base/wrap.h"
#include "data/column_roles.h"
#include "data/file_reader.h"
#include "data/read/cells.h"
#include "data/schema/conventions.h"
#include "data/schema/unused_columns.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

Source source_of_questions(const QuestionOptions& given) {
  DataOptions options = given.bare;
  options.train = {given.input};
  return Source::of_training(options);
}

// A head's run does not record a text column that it took for being the only one, but its file may still be there.
std::optional<std::string> text_column_of_training(const DataOptions& trained) {
  if (!trained.is_labelled() || !trained.prompt.empty() || trained.train.empty()) return std::nullopt;
  try {
    const DataFile file = Source::of_training(trained).files(/*may_download=*/false).front();
    std::optional<Row> row = open_table(file, trained)->next();
    if (!row) return std::nullopt;
    standardise(*row, trained);
    const std::string column = choose_columns(file.name, row->cells, trained).input;
    return columns_named(row->cells, roles::kLabelledText.usual_names).empty() ? std::optional(column) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// In the order to try them: the run's columns, in the syntax of any file and then in that of its own, before the usual.
std::vector<DataOptions> readings_to_try(const QuestionOptions& given) {
  const DataOptions& bare = given.bare;
  std::vector<DataOptions> trained;
  if (bare.prompt.empty() && !given.trained.mix.empty()) {
    for (Part& part : training_parts(given.trained)) {
      if (!part.options.prompt.empty()) trained.push_back(std::move(part.options));
    }
  }
  if (const std::optional<std::string> column = text_column_of_training(given.trained))
    trained.emplace_back(given.trained).prompt = {*column};
  DataOptions& own = trained.emplace_back(given.trained);
  // A column that the user names may hold anything.
  const bool shapes_prompt = own.format == Format::kAlpaca || own.format == Format::kText;
  if (!bare.prompt.empty() && !shapes_prompt) own.format = bare.format;

  std::vector<DataOptions> readings;
  for (const DataOptions& options : trained) {
    readings.emplace_back(options).encoding = bare.encoding;
    if (options.encoding != bare.encoding) readings.push_back(options);
    if (options.sheet == bare.sheet && options.delimiter == bare.delimiter) continue;
    DataOptions& plain = readings.emplace_back(options);
    std::tie(plain.encoding, plain.sheet, plain.delimiter) = std::tie(bare.encoding, bare.sheet, bare.delimiter);
  }
  readings.emplace_back(bare).answer = given.trained.answer;
  for (DataOptions& options : readings) {
    options.may_lack_context = true;
    options.only_leaves = false;
  }
  return readings;
}

}  // namespace

Questions::Questions(QuestionOptions options, ChatFormat format)
    : given_(std::move(options)), format_(std::move(format)), files_(source_of_questions(given_).files()) {
  std::exception_ptr failure;  // Of the reading that got furthest.
  std::pair<bool, int64_t> furthest;
  std::vector<DataOptions> readings = readings_to_try(given_);
  for (DataOptions& reading : readings) {
    // With some of the run's columns, the file was meant to have them all.
    if (&reading == &readings.back() && furthest.first) break;
    reading_ = std::move(reading);
    try {
      check_rows();
      if (size_ == 0) throw InputError("{} is empty: it has no rows; give a file with some", given_.input);
      log::summary("{} ({}): {}", given_.input, summary_, counted(size_, "row"));
      return;
    } catch (const InputError&) {
      if (failure && std::pair(has_columns_, rows_seen_) <= furthest) continue;
      failure = std::current_exception();
      furthest = {has_columns_, rows_seen_};
    }
  }
  std::rethrow_exception(failure);
}

void Questions::check_rows() {
  has_columns_ = false;
  rows_seen_ = size_ = faults_ = 0;
  summary_.clear();
  wanted_ = rows_wanted(source_of_questions(given_), files_, with_lines(reading_, files_.front()));
  try {
    for_each([&](const QuestionRow& row) {
      ++size_;
      longest_ = std::max(longest_, std::ssize(row.question.tokens));
      faults_ += row.fault.empty() ? 0 : 1;
    });
  } catch (const LooksLikeAlpaca&) {
    if (std::exchange(reading_.prefers_alpaca, true)) throw;
    check_rows();
  }
}

void Questions::for_each(const std::function<void(QuestionRow)>& take) {
  rows_seen_ = 0;
  for (const DataFile& file : files_) read_file(file, take);
}

void Questions::read_file(const DataFile& file, const std::function<void(QuestionRow)>& take) {
  const std::unique_ptr<Table> table = open_table(file, with_lines(reading_, file));
  std::optional<Row> row = table->next();
  if (!row) return;
  // Before the columns are renamed.
  const auto cells_of = [&](Row& read) {
    if (!given_.keeps_cells) return std::string();
    return at_place(read.place, [&] { return read.parsed().dump(-1, ' ', false, Json::error_handler_t::replace); });
  };
  const std::string first_cells = cells_of(*row);
  const Columns columns = columns_of(file, *row);
  const int64_t first_seen = rows_seen_;
  int64_t next_number = table->first_row();
  for (; row && rows_seen_ < wanted_.end; row = table->next(), ++rows_seen_) {
    const int64_t first_skipped = std::exchange(next_number, row->place.row + 1);
    if (rows_seen_ < wanted_.begin) continue;
    // A table passes over its empty rows and its totals, which would shift every answer after them.
    for (int64_t number = first_skipped; number < row->place.row; ++number)
      take({.fault = Place{.file = file.name, .row = number}.text() + ": the row is empty, or holds only totals"});
    std::string cells = rows_seen_ == first_seen ? first_cells : cells_of(*row);
    QuestionRow encoded = encode(*row, columns);
    encoded.cells = std::move(cells);
    take(std::move(encoded));
  }
  for (const std::string& note : table->notes()) summary_ += "; " + note;
}

Columns Questions::columns_of(const DataFile& file, Row& first) {
  at_place(first.place, [&] { standardise(first, reading_); });
  has_columns_ |= std::ranges::any_of(
      reading_.prompt, [&](const std::string& name) { return find_column(first.cells, name).has_value(); });
  Columns columns = choose_question_columns(file.name, first.cells, reading_);
  has_columns_ = true;
  columns.writes_tool_calls = format_.writes_tool_calls();
  std::vector<std::string> names = {excerpt(columns.input.empty() ? columns.answer : columns.input)};
  for (const std::string& name : columns.more_inputs) names.push_back(excerpt(name));
  summary_ = with_lines(reading_, file).format == Format::kLines ? "lines" : fmt::format("{}", fmt::join(names, ", "));
  return columns;
}

QuestionRow Questions::encode(Row& row, const Columns& columns) const {
  return at_place(row.place, [&]() -> QuestionRow {
    Question question = ask_row(row, columns, reading_, given_.asking, format_).question;
    if (question.tokens.empty()) return {.fault = row.place.text() + ": the prompt is empty"};
    if (const TokenId id = std::ranges::max(question.tokens); id >= given_.vocabulary) {
      throw InputError("the token id {} is outside the model's vocabulary of {}; use the tokenizer that belongs to it",
                       id, format_count(given_.vocabulary));
    }
    if (std::ssize(question.tokens) <= given_.most_tokens) return {std::move(question)};
    return {.fault =
                fmt::format("{}: the prompt has {} tokens, and the model has room for {}; shorten it", row.place.text(),
                            format_count(std::ssize(question.tokens)), format_count(given_.most_tokens))};
  });
}

}  // namespace shardtune::data
