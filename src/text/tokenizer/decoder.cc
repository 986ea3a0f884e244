#include "text/tokenizer/decoder.h"

#include <optional>

#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/spelling.h"

namespace shardtune::text::tokenizer {
namespace {

using Pieces = std::vector<std::string>;

constexpr size_t kMaxDecodedBytes = size_t{64} << 20;

void replace_all(std::string& text, std::string_view from, std::string_view to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
}

void separate_with_spaces(Pieces& pieces) {
  for (size_t i = 0; i + 1 < pieces.size(); ++i) pieces[i] += ' ';
}

void fuse(Pieces& pieces) {
  std::string text;
  for (const std::string& piece : pieces) text += piece;
  pieces = {std::move(text)};
}

void undo_byte_level(Pieces& pieces) {
  std::string bytes;
  // Added tokens need not be spelt in the alphabet.
  for (const std::string& piece : pieces) bytes += byte_level_bytes(piece).value_or(piece);
  pieces = {repair_utf8(bytes)};
}

void undo_byte_fallback(Pieces& pieces) {
  Pieces decoded;
  std::string run;
  const auto finish_run = [&] {
    if (valid_utf8_length(run) < run.size()) {
      decoded.insert(decoded.end(), run.size(), std::string(kReplacementCharacter));
    } else if (!run.empty()) {
      decoded.push_back(run);
    }
    run.clear();
  };
  for (std::string& piece : pieces) {
    if (const std::optional<char> byte = fallback_byte(piece)) {
      run += *byte;
    } else {
      finish_run();
      decoded.push_back(std::move(piece));
    }
  }
  finish_run();
  pieces = std::move(decoded);
}

Decoder::Step undo_metaspace(Metaspace options) {
  return [options = std::move(options)](Pieces& pieces) {
    for (size_t i = 0; i < pieces.size(); ++i) {
      replace_all(pieces[i], options.marker, i == 0 && options.prepend != Metaspace::Prepend::kNever ? "" : " ");
    }
  };
}

Decoder::Step undo_word_suffix(const Field& suffix) {
  if (suffix.string().empty()) suffix.fail("is empty");
  return [suffix = suffix.string()](Pieces& pieces) {
    for (size_t i = 0; i < pieces.size(); ++i) replace_all(pieces[i], suffix, i + 1 == pieces.size() ? "" : " ");
  };
}

Decoder::Step replace_in_each(Normalizer::Step replace) {
  return [replace = std::move(replace)](Pieces& pieces) {
    size_t bytes = 0;
    for (std::string& piece : pieces) {
      TrackedText text(piece, {0, piece.size()}, /*tracked=*/false);
      replace(text);
      piece = text.view();
      // Its room is new at each such step.
      check_room(bytes += piece.size(), kMaxDecodedBytes);
    }
  };
}

Decoder::Step strip_each(char32_t code, int from_start, int from_end) {
  return [character = to_utf8(code), from_start, from_end](Pieces& pieces) {
    for (std::string& piece : pieces) {
      std::string_view rest = piece;
      for (int i = 0; i < from_start && rest.starts_with(character); ++i) rest.remove_prefix(character.size());
      for (int i = 0; i < from_end && rest.ends_with(character); ++i) rest.remove_suffix(character.size());
      piece = std::string(rest);
    }
  };
}

Decoder::Step read_step(const Field& field) {
  const std::string type = field["type"].string();
  if (type == "ByteLevel") return undo_byte_level;
  if (type == "ByteFallback") return undo_byte_fallback;
  if (type == "Metaspace") return undo_metaspace(read_metaspace(field));
  if (type == "BPEDecoder") return undo_word_suffix(field["suffix"]);
  if (type == "Replace") return replace_in_each(read_replace(field));
  if (type == "Fuse") return fuse;
  if (type == "Strip")
    return strip_each(field["content"].character(), field["start"].integer(), field["stop"].integer());
  field["type"].fail_unsupported("ByteLevel, ByteFallback, Metaspace, BPEDecoder, Replace, Fuse or Strip");
}

}  // namespace

Decoder read_decoder(const Field& field) {
  Decoder decoder;
  if (field.is_null()) decoder.add(separate_with_spaces);
  for (const Field& component : components_of(field, "decoders")) decoder.add(read_step(component));
  return decoder;
}

}  // namespace shardtune::text::tokenizer
