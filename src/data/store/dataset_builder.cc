#include "data/store/dataset_builder.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "data/read/numbers.h"
#include "data/schema/labels.h"
#include "data/store/prompt_record.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr size_t kSpellingNotes = 4;

void drop_first(LabelledTokens& tokens, int64_t count) {
  for (std::vector<TokenId>* list : {&tokens.input_ids, &tokens.labels})
    list->erase(list->begin(), list->begin() + count);
}

bool has_trained(const LabelledTokens& tokens) { return tokens.view().trained_tokens() > 0; }

int64_t prompt_length(const LabelledTokens& tokens) {
  return std::ranges::find_if(tokens.labels, [](TokenId label) { return label != kUntrained; }) - tokens.labels.begin();
}

}  // namespace

void DatasetBuilder::start_part(const DataOptions& options) {
  options_ = &options;
  facts_.part_sizes.push_back(0);
  bad_number_.clear();
}

void DatasetBuilder::start_file(const std::string& name, Task task, const Columns& columns) {
  origin_ = {.file = std::ssize(facts_.files)};
  facts_.files.push_back(name);
  facts_.task = task;
  reads_pairs_ = columns.format == Format::kPreference;
  if ((task == Task::kClasses || columns.labels.size() > 1) && facts_.classes.empty()) facts_.classes = columns.labels;
}

void DatasetBuilder::set_class_names(std::vector<std::string> names) {
  // Names such as 1 to 5 could not be told from the numbers 0 to 4 that stand for them.
  if (std::ranges::all_of(names, [](const std::string& name) { return as_number(name).has_value(); })) return;
  if (!stored_names_.empty() && names != stored_names_)
    throw InputError("its labels stand for other classes than those of an earlier file; give all files the same");
  stored_names_ = std::move(names);
}

bool DatasetBuilder::cut(LabelledTokens& tokens, bool is_chat, bool keeps_end) const {
  const int64_t limit = options_->length_limit();
  if (tokens.view().size() <= limit) return false;
  if (keeps_end) drop_first(tokens, tokens.view().size() - limit);
  tokens.input_ids.resize(limit);
  tokens.labels.resize(limit);
  if (is_chat && !keeps_end) format_.close_cut(tokens);
  return true;
}

// Both sides lose the same start, or else their answers would follow different prompts.
bool DatasetBuilder::cut_pair(EncodedRow& row) const {
  const int64_t excess = std::max(row.tokens.view().size(), row.rejected.view().size()) - options_->length_limit();
  if (excess <= 0) return false;
  const bool cuts_alike = options_->keeps_end && options_->rejected_prompt.empty();
  const int64_t prompt = std::min(prompt_length(row.tokens), prompt_length(row.rejected));
  for (LabelledTokens* side : {&row.tokens, &row.rejected}) {
    if (cuts_alike) drop_first(*side, std::clamp<int64_t>(prompt - 1, 0, excess));
    cut(*side, row.is_chat, options_->keeps_end && !cuts_alike);
  }
  return true;
}

void DatasetBuilder::note_size(size_t row_bytes) {
  int64_t& largest = facts_.row_counts.largest_bytes;
  largest = std::max(largest, static_cast<int64_t>(row_bytes));
}

void DatasetBuilder::add(EncodedRow row, const Place& place, RowNumber number, uint64_t family) {
  origin_.number = number;
  RowCounts& counts = facts_.row_counts;
  if (!stored_names_.empty() && row.label == "-1") row.label.clear();  // As datasets marks a row without one.
  if (row.has_tool_calls_as_text) ++counts.tool_calls_as_text;
  const bool is_unpaired = facts_.task == Task::kUnpaired;
  if (is_unpaired) count_verdicts(row);
  const bool needs_label = options_->is_labelled() || (is_unpaired && !reads_pairs_);
  const bool lacks_label = needs_label && row.label.empty() && row.targets.empty();
  if (row.is_bad_answer || row.has_empty_answer || lacks_label) {
    ++(row.is_bad_answer ? counts.bad_answer : row.has_empty_answer ? counts.empty_answer : counts.no_label);
    return;
  }
  const Kin kin{row.opening, family};
  const auto where = [&] { return place.text(); };
  const bool is_kept = facts_.task == Task::kPrompts ? add_prompt(row, kin)
                       : is_unpaired && reads_pairs_ ? add_both_answers(row, where, kin)
                                                     : add_samples(row, where, kin);
  if (!is_kept) return;
  const int thinking = row.thinking ? int{*row.thinking} : -1;
  if (!std::exchange(has_samples_, true)) {
    facts_.shared_system = row.system;
    facts_.shared_thinking = thinking;
  }
  if (row.system != facts_.shared_system) facts_.shared_system.clear();
  if (thinking != facts_.shared_thinking) facts_.shared_thinking = -1;
  if (row.has_empty_prompt) ++counts.empty_prompt;
  if (row.has_context) ++counts.with_context;
}

void DatasetBuilder::count_verdicts(const EncodedRow& row) {
  RowCounts& counts = facts_.row_counts;
  if (reads_pairs_ || row.targets == std::vector{1.0F}) ++counts.desirable;
  if (reads_pairs_ || row.targets == std::vector{0.0F}) ++counts.undesirable;
  if (row.label != "0" && row.label != "-1") return;
  if (const std::string earlier = std::exchange(bad_number_, row.label); earlier.empty() || earlier == row.label)
    return;
  throw InputError(
      "the labels include both 0 and -1, so one may mean neutral or missing; leave those labels empty, or write all as "
      "true or false");
}

// A prompt that is cut would ask something else, so a long one is skipped.
bool DatasetBuilder::add_prompt(const EncodedRow& row, Kin kin) {
  RowCounts& counts = facts_.row_counts;
  const Sample prompt = row.tokens.view();
  if (!row.prompt || prompt.size() > options_->prompt_limit()) {
    ++(row.prompt ? counts.long_prompt : counts.no_prompt);
    return false;
  }
  if (row.prompt->expected.empty()) ++counts.no_expected;
  if (const TokenId largest = std::ranges::max(prompt.input_ids); largest > facts_.largest_id.id)
    facts_.largest_id = {largest, row.prompt->place};
  writer_.add(prompt, {}, kin, origin_, record_of(*row.prompt));
  ++facts_.part_sizes.back();
  return true;
}

// A preference as two unpaired answers, which their kin keeps together.
bool DatasetBuilder::add_both_answers(EncodedRow& row, const std::function<std::string()>& place, Kin kin) {
  EncodedRow rejected{.tokens = std::move(row.rejected), .targets = {0}, .is_chat = row.is_chat};
  row.targets = {1};
  const bool keeps_chosen = add_samples(row, place, kin);
  return add_samples(rejected, place, kin) || keeps_chosen;
}

bool DatasetBuilder::add_samples(EncodedRow& row, const std::function<std::string()>& place, Kin kin) {
  RowCounts& counts = facts_.row_counts;
  const bool is_pair = facts_.task == Task::kPreference;
  std::vector<LabelledTokens*> sequences;
  sequences.reserve(row.earlier.size() + 2);
  for (LabelledTokens& tokens : row.earlier) sequences.push_back(&tokens);
  sequences.push_back(&row.tokens);
  if (is_pair) sequences.push_back(&row.rejected);
  const auto keeps_enough = [&] {
    std::erase_if(sequences, [&](const LabelledTokens* tokens) {
      return options_->is_labelled() ? tokens->input_ids.empty() : !has_trained(*tokens);
    });
    return sequences.size() >= (is_pair ? 2U : 1U);
  };
  const auto skip = [](int64_t& count) {
    ++count;
    return false;
  };
  if (!keeps_enough()) return skip(counts.nothing_to_train);
  bool is_cut = is_pair && cut_pair(row);
  for (LabelledTokens* tokens : sequences) is_cut |= cut(*tokens, row.is_chat, options_->keeps_end);
  if (!keeps_enough()) return skip(counts.answer_cut_off);
  if (is_pair && is_cut && row.tokens.input_ids == row.rejected.input_ids) return skip(counts.equal_sides);

  if (is_cut) ++counts.cut;
  if (!is_pair && sequences.size() > 1) ++counts.split;
  if (facts_.task == Task::kClass) row.targets = {class_index(row.label)};
  for (const LabelledTokens* tokens : sequences) {
    Sample kept = tokens->view();
    while (options_->is_labelled() && kept.size() > 1 && kept.input_ids.back() == options_->padding_id)
      kept = kept.slice(0, kept.size() - 1);
    const TokenId largest = std::max(std::ranges::max(kept.input_ids), std::ranges::max(kept.labels));
    if (largest > facts_.largest_id.id) facts_.largest_id = {largest, place()};
    writer_.add(kept, row.targets, kin, origin_);
  }
  facts_.part_sizes.back() += is_pair ? 1 : std::ssize(sequences);
  return true;
}

void DatasetBuilder::add_to_text(const EncodedRow& passage, bool is_last, std::string_view file) {
  std::ranges::copy(passage.tokens.input_ids, std::back_inserter(text_));
  std::span<const TokenId> rest = text_;
  while (std::ssize(rest) >= (is_last ? 1 : options_->piece_length())) {
    EncodedRow piece;
    piece.tokens.append(rest.first(std::min(std::ssize(rest), options_->piece_length())), /*trained=*/true);
    rest = rest.subspan(piece.tokens.input_ids.size());
    const Kin kin{hash_of(piece.tokens.input_ids), std::hash<std::string_view>()(file) + ++pieces_};
    if (!add_samples(piece, [&] { return fmt::format("{}, piece {}", file, pieces_); }, kin)) continue;
    has_samples_ = true;
    facts_.shared_system.clear();
  }
  text_.erase(text_.begin(), text_.end() - std::ssize(rest));
  if (is_last) pieces_ = 0;
}

float DatasetBuilder::class_index(const std::string& label) {
  if (!options_->classes.empty()) {
    const bool goes_by_name = !stored_names_.empty() && has_classes(options_->classes, stored_names_);
    const std::optional<int64_t> stored = goes_by_name ? find_class(label, stored_names_) : std::nullopt;
    return static_cast<float>(class_of(stored ? stored_names_[*stored] : label, options_->classes));
  }
  Class& seen = classes_.try_emplace(class_key(label), Class{std::ssize(classes_)}).first->second;
  ++seen.spellings[label];
  return static_cast<float>(seen.order);
}

// Each by its commonest spelling.
void DatasetBuilder::name_classes(Reading& reading) {
  std::vector<std::string> names;
  for (size_t notes = 0; const auto& [key, seen] : classes_) {
    names.push_back(std::ranges::max_element(seen.spellings, {}, [](const auto& one) { return one.second; })->first);
    if (seen.spellings.size() > 1 && ++notes <= kSpellingNotes)
      reading.notes.push_back(fmt::format("took {} for one class", std::views::keys(seen.spellings)));
  }
  reading.class_names = stored_names_;
  facts_.classes = names.empty() ? options_->classes : classes_among(names);
  facts_.class_numbers.resize(facts_.classes.size());
  for (size_t i = 0; i < facts_.classes.size(); ++i)
    facts_.class_numbers[names.empty() ? i : classes_.at(class_key(facts_.classes[i])).order] = static_cast<int64_t>(i);
}

void DatasetBuilder::finish(Reading reading) {
  if (facts_.task == Task::kClass) name_classes(reading);
  writer_.finish(facts_, reading);
}

}  // namespace shardtune::data
