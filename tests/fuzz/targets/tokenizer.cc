// The input is three lines: tokenizer.json, tokenizer_config.json and a text.
#include "text/tokenizer.h"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "fuzz/target.h"

namespace shardtune::fuzz {
namespace {

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

std::string seed(std::string_view stages, std::string_view model, std::string_view type = "BPE") {
  return fmt::format(
      R"({{"added_tokens":[{{"id":9,"content":"<s>","special":true,"normalized":false,"lstrip":true}},)"
      R"({{"id":10,"content":"ba","single_word":true,"rstrip":true,"normalized":true}}],{},"model":{{"type":"{}",{}}}}})"
      "\n"
      R"({{"eos_token":"<s>","bos_token":{{"content":"<b>"}},"added_tokens_decoder":{{"9":{{"content":"<s>"}}}}}})"
      "\n <s>ab  Ab'll 12, ba é\u0301ﬁ 한😀\t\r\nabab ",
      stages, type, model);
}

// A table of replacements that turns "A" into "ab": its trie's size, 256 units of trie, and the replacement.
std::string charsmap() {
  std::array<uint32_t, 258> words{1024};
  words[1 + 'A'] = 'A' | 1U << 8 | ('A' ^ 1U) << 10;
  words[1 + 1] = 1U << 31;
  words.back() = 'a' | 'b' << 8;
  return absl::Base64Escape({reinterpret_cast<const char*>(words.data()), sizeof words});
}

}  // namespace

std::vector<std::string> seeds() {
  return {seed(R"("normalizer":{"type":"NFC"},"decoder":{"type":"ByteLevel"},"pre_tokenizer":{"type":"Sequence",)"
               R"x("pretokenizers":[{"type":"Split","pattern":{"Regex":"(?i:'ll)|\\p{L}+|\\s+(?!\\S)"},)x"
               R"("behavior":"Isolated","invert":false},{"type":"Digits","individual_digits":true},)"
               R"({"type":"ByteLevel","add_prefix_space":true,"use_regex":true}]})",
               R"("ignore_merges":true,"vocab":{"a":0,"b":1,"ab":2,"Ġ":3,"Ġab":4},"merges":[["a","b"],["Ġ","ab"]])"),
          seed(R"("normalizer":{"type":"Sequence","normalizers":[{"type":"Prepend","prepend":"▁"},{"type":"NFKD"},)"
               R"({"type":"Replace","pattern":{"String":" "},"content":"▁"},{"type":"Lowercase"},)"
               R"({"type":"StripAccents"}]},"post_processor":{"type":"TemplateProcessing",)"
               R"("single":[{"SpecialToken":{"id":"<s>"}},{"Sequence":{"id":"A"}}],)"
               R"("special_tokens":{"<s>":{"ids":[9]}}},"decoder":{"type":"Sequence","decoders":[)"
               R"({"type":"ByteFallback"},{"type":"Replace","pattern":{"String":"▁"},"content":" "},{"type":"Fuse"},)"
               R"({"type":"Strip","content":" ","start":1,"stop":0}]})",
               R"("byte_fallback":true,"unk_token":"u","fuse_unk":true,)"
               R"("vocab":{"u":0,"a":1,"b":2,"ab":3,"▁":4,"<0x31>":5,"<0xF0>":6},"merges":["a b"])"),
          seed(R"("normalizer":{"type":"Strip","strip_left":true,"strip_right":true},)"
               R"("pre_tokenizer":{"type":"Sequence","pretokenizers":[)"
               R"({"type":"Metaspace","replacement":"▁","prepend_scheme":"first","split":true},)"
               R"({"type":"Punctuation","behavior":"MergedWithNext"},{"type":"Whitespace"},)"
               R"({"type":"CharDelimiterSplit","delimiter":"2"}]},"decoder":{"type":"BPEDecoder","suffix":"</w>"})",
               R"("continuing_subword_prefix":"##","end_of_word_suffix":"</w>",)"
               R"("vocab":{"a":0,"##b</w>":1,"ab</w>":2,"##b":3,"▁":4},"merges":["a ##b</w>"])"),
          seed(fmt::format(R"("normalizer":{{"type":"Precompiled","precompiled_charsmap":"{}"}})", charsmap()),
               R"("unk_id":0,"byte_fallback":true,"vocab":[["u",0.0],["a",-1.5],["b",-2],["ab",-3.5e0],["<0x31>",0]])",
               "Unigram")};
}

void check(std::string_view input) {
  const fs::path folder = file_with("tokenizer.json", take_line(input)).parent_path();
  file_with("tokenizer_config.json", take_line(input));
  const text::Tokenizer tokenizer = text::Tokenizer::load(folder);
  const text::Encoding encoding = tokenizer.encode_with_spans(input);
  expect(encoding.ids == tokenizer.encode(input), "the same ids with spans as without");
  expect(encoding.spans.size() == encoding.ids.size(), "a span for each id");
  for (const text::TextSpan span : encoding.spans)
    expect(span.begin <= span.end && span.end <= input.size(), "spans inside the text");
  for (const text::TokenId id : encoding.ids)
    expect(id < tokenizer.size() && tokenizer.token_text(id).has_value(), "ids of the vocabulary");
  tokenizer.decode(encoding.ids, /*skip_special=*/false);
}

}  // namespace shardtune::fuzz
