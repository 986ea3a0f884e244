#include "text/tokenizer/pre_tokenizer.h"

#include <fmt/format.h>

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/spelling.h"

namespace shardtune::text::tokenizer {
namespace {

using Step = Stage<Words>::Step;

// What ByteLevel splits on: GPT-2's contractions, words, numbers, symbols and spaces.
constexpr std::string_view kByteLevelWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// What becomes of a delimiter.
enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

Behavior read_behavior(const Field& field) {
  const std::string& name = field.string();
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  field.fail_unsupported("Removed, Isolated, MergedWithPrevious, MergedWithNext or Contiguous");
}

// Whether two neighbouring pieces belong to one word.
bool joins(Behavior behavior, bool left_is_delimiter, bool right_is_delimiter) {
  if (behavior == Behavior::kMergedWithPrevious) return !left_is_delimiter && right_is_delimiter;
  if (behavior == Behavior::kMergedWithNext) return left_is_delimiter && !right_is_delimiter;
  return behavior == Behavior::kContiguous && left_is_delimiter == right_is_delimiter;
}

// The delimiters are the pattern's matches or, with `invert`, what lies between them.
Step split(Pattern pattern, Behavior behavior, bool invert = false) {
  return [pattern = std::move(pattern), behavior, invert](Words& words) {
    std::vector<TextSpan> parts;
    std::vector<TextSpan> matches;
    for (const TextSpan word : words.spans) {
      const size_t parts_before = parts.size();
      size_t done = word.begin;
      bool after_delimiter = false;
      const auto add_piece = [&](size_t end, bool is_delimiter) {
        if (parts.size() > parts_before && joins(behavior, after_delimiter, is_delimiter)) {
          parts.back().end = end;
        } else if (!is_delimiter || behavior != Behavior::kRemoved) {
          parts.push_back({done, end});
        }
        done = end;
        after_delimiter = is_delimiter;
      };
      pattern(slice(words.text.view(), word), matches);
      for (const TextSpan match : matches) {
        if (done < word.begin + match.begin) add_piece(word.begin + match.begin, invert);
        add_piece(word.begin + match.end, !invert);
      }
      if (done < word.end) add_piece(word.end, invert);
    }
    std::erase_if(parts, [](TextSpan part) { return part.begin == part.end; });
    words.spans = std::move(parts);
  };
}

// `write(from, word, to)` appends the new spelling of one word.
template <typename Write>
Step respell(Write write) {
  return [write = std::move(write)](Words& words) {
    TrackedText text = words.text.blank();
    for (TextSpan& word : words.spans) {
      const size_t begin = text.size();
      write(words.text, word, text);
      word = {begin, text.size()};
    }
    words.text = std::move(text);
  };
}

void write_with_leading_space(const TrackedText& from, TextSpan word, TrackedText& to) {
  if (from.view()[word.begin] != ' ') to.append(" ", from.origin(word.begin));
  to.append_from(from, word);
}

void write_byte_level(const TrackedText& from, TextSpan word, TrackedText& to) {
  const auto& alphabet = byte_level_alphabet();
  for (size_t at = word.begin; at < word.end; ++at) {
    to.append(alphabet[static_cast<unsigned char>(from.view()[at])], from.origin(at));
  }
}

void write_metaspace(const Metaspace& options, const TrackedText& from, TextSpan word, TrackedText& to) {
  const std::string_view text = slice(from.view(), word);
  const bool wants_marker = options.prepend == Metaspace::Prepend::kAlways ||
                            (options.prepend == Metaspace::Prepend::kFirst && from.origin(word).begin == 0);
  if (wants_marker && !text.starts_with(' ') && !text.starts_with(options.marker)) {
    to.append(options.marker, from.origin(word.begin));
  }
  for (size_t at = 0; at < text.size(); ++at) {
    to.append(text[at] == ' ' ? options.marker : text.substr(at, 1), from.origin(word.begin + at));
  }
}

void add_byte_level(const Field& field, Stage<Words>& stage) {
  if (field["add_prefix_space"].boolean()) stage.add(respell(write_with_leading_space));
  if (field["use_regex"].boolean_or(true)) {
    stage.add(split(regex_pattern(kByteLevelWords, field.place()), Behavior::kIsolated));
  }
  stage.add(respell(write_byte_level));
}

void add_metaspace(const Metaspace& options, PreTokenizer& pre_tokenizer) {
  pre_tokenizer.reads_origins |= options.prepend == Metaspace::Prepend::kFirst;
  pre_tokenizer.split.add(respell(std::bind_front(write_metaspace, options)));
  if (options.split) pre_tokenizer.split.add(split(literal_pattern(options.marker), Behavior::kMergedWithNext));
}

Step read_plain_split(const Field& field) {
  const std::string type = field["type"].string();
  if (type == "Split") {
    return split(read_pattern(field["pattern"]), read_behavior(field["behavior"]), field["invert"].boolean());
  }
  if (type == "Digits") {
    const bool individual = field["individual_digits"].boolean();
    return split(character_pattern(is_numeric), individual ? Behavior::kIsolated : Behavior::kContiguous);
  }
  if (type == "Punctuation") {
    const Field behavior = field["behavior"];
    return split(character_pattern(is_punctuation), behavior.is_null() ? Behavior::kIsolated : read_behavior(behavior));
  }
  if (type == "Whitespace") {
    const std::string words = fmt::format(R"([{0}]+|[^{0}\p{{White_Space}}]+)", kWordCharacters);
    return split(regex_pattern(words, field.place()), Behavior::kRemoved, /*invert=*/true);
  }
  if (type == "WhitespaceSplit") return split(character_pattern(is_whitespace), Behavior::kRemoved);
  if (type == "CharDelimiterSplit") {
    return split(literal_pattern(to_utf8(field["delimiter"].character())), Behavior::kRemoved);
  }
  field["type"].fail_unsupported(
      "ByteLevel, Metaspace, Split, Digits, Punctuation, Whitespace, WhitespaceSplit or CharDelimiterSplit");
}

}  // namespace

PreTokenizer read_pre_tokenizer(const Field& field) {
  PreTokenizer pre_tokenizer;
  for (const Field& component : components_of(field, "pretokenizers")) {
    const std::string type = component["type"].string();
    if (type == "ByteLevel") {
      add_byte_level(component, pre_tokenizer.split);
    } else if (type == "Metaspace") {
      add_metaspace(read_metaspace(component), pre_tokenizer);
    } else {
      pre_tokenizer.split.add(read_plain_split(component));
    }
  }
  return pre_tokenizer;
}

}  // namespace shardtune::text::tokenizer
