#include "text/tokenizer.h"

#include <future>

#include "support/support.h"

namespace shardtune::text {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::input_error_of;
using ::testing::Pair;
using testing::ScratchFolder;

constexpr std::string_view kModel = R"("type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, " ": 3}, "merges": ["a b"])";

std::string file_with(std::string_view keys) { return fmt::format(R"({{{}, "model": {{{}}}}})", keys, kModel); }
std::string model_with(std::string_view keys) { return fmt::format(R"({{"model": {{{}}}}})", keys); }

Tokenizer load(std::string_view tokenizer_json, std::string_view config = "{}") {
  const ScratchFolder folder;
  folder.write("tokenizer.json", tokenizer_json);
  folder.write("tokenizer_config.json", config);
  return Tokenizer::load(folder.path());
}

TEST(Tokenizer, LooksTokensUp) {
  const Tokenizer tokenizer =
      load(file_with(R"("added_tokens": [{"id": 4, "content": "<x>"}])"), R"({"eos_token": {"content": "</s>"}})");
  EXPECT_EQ(tokenizer.size(), 6);
  EXPECT_EQ(tokenizer.eos_id(), 5);
  EXPECT_THAT(tokenizer.special_tokens(), ElementsAre(Pair("eos_token", "</s>")));
  EXPECT_EQ(tokenizer.find_token("ab"), 2);
  EXPECT_EQ(tokenizer.find_token("ba"), std::nullopt);
  EXPECT_EQ(tokenizer.token_text(4), "<x>");
  EXPECT_EQ(tokenizer.token_text(6), std::nullopt);
  EXPECT_TRUE(tokenizer.is_added(4) && !tokenizer.is_special(4) && tokenizer.is_special(5) && !tokenizer.is_added(2));
  EXPECT_EQ(tokenizer.decode(std::vector{-1, 2, 6, 5, 4}, /*skip_special=*/true), "ab <x>");
}

TEST(Tokenizer, KeepsTheCachesOfTokenizersAndThreadsApart) {
  const Tokenizer merging = load(file_with(R"("pre_tokenizer": {"type": "Whitespace"})"));
  const Tokenizer plain = load(model_with(R"("vocab": {"a": 7, "b": 9}, "merges": [])"));
  const auto encode_in_turn = [&] {
    for (int round = 0; round < 200; ++round) {
      EXPECT_THAT(merging.encode("ab ab"), ElementsAre(2, 2));
      EXPECT_THAT(plain.encode("ab"), ElementsAre(7, 9));
    }
  };
  auto other_thread = std::async(std::launch::async, encode_in_turn);
  encode_in_turn();
  other_thread.get();
}

TEST(Tokenizer, NamesWhatIsUnsupportedOrMalformed) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"model": {"vocab": {"a")", "parse error at line 1, column 25"},
      {"[]", "expected an object but found an array"},
      {"{}", "model: expected an object but found nothing"},
      {std::string(100, '['), "nested more than 64 levels"},
      {model_with(R"("type": "WordPiece", "vocab": {"a": 0})"), R"(model.type: "WordPiece" is not supported)"},
      {model_with(R"("type": "Unigram", "vocab": {"a": 0})"), "model.vocab: expected a list of tokens"},
      {model_with(R"("vocab": [["a", -1.5], ["b"]])"), "model.vocab[1]: expected a token and its score"},
      {model_with(R"("vocab": [["a", "b"]])"), "model.vocab[0]: expected a token and its score"},
      {model_with(R"("vocab": [["a", -1.5]], "unk_id": 1)"), "model.unk_id: no token has id 1"},
      {model_with(R"("type": "BPE", "vocab": [["a", -1.5]], "merges": [])"), "model.vocab: expected an object"},
      {model_with(R"("vocab": {"a": 0})"), "a model without merges or scores is not supported"},
      {model_with(R"("dropout": 0.1, "merges": [])"), "model.dropout: BPE dropout is not supported"},
      {model_with(R"("type": "BPE", "vocab": {"a": 0})"), "model.merges: expected an array but found nothing"},
      {model_with(R"("vocab": [], "merges": [])"), "model.vocab: expected an object of tokens"},
      {model_with(R"("vocab": {"a": -1})"), R"(model.vocab: the id of "a" is not a whole number)"},
      {model_with(R"("vocab": {"a": 4000000000})"), R"(model.vocab: the id of "a" is not a whole number)"},
      {model_with(R"("vocab": {"a": {}})"), R"(model.vocab: the id of "a" is not a whole number)"},
      {model_with(R"("vocab": {"a": 0, "b": 0}, "merges": [])"), R"("a" and "b" both have id 0)"},
      {model_with(R"("vocab": {"a": 0, "a": 1}, "merges": [])"), R"("a" appears twice)"},
      {model_with(R"("merges": ["a b", "a b c"])"), "model.merges[1]: expected two tokens"},
      {model_with(R"("merges": [["a"]])"), "model.merges[0]: expected two tokens"},
      {model_with(R"("merges": [["a", "b", "c"]])"), "model.merges[0]: expected two tokens"},
      {model_with(R"("merges": [["a", 1]])"), "model.merges[0]: expected two tokens"},
      {model_with(R"("merges": ["a a"], "vocab": {"a": 0})"), R"(needs "aa", which model.vocab lacks)"},
      {model_with(R"("continuing_subword_prefix": "##", )" + std::string(kModel)),
       "lacks the continuing_subword_prefix"},
      {file_with(R"("normalizer": {"type": "Sequence", "normalizers": [{"type": "BertNormalizer"}]})"),
       R"(normalizer.normalizers[0].type: "BertNormalizer" is not supported)"},
      {file_with(R"("normalizer": {"type": "Precompiled", "precompiled_charsmap": "/////w=="})"),
       "precompiled_charsmap: is not SentencePiece's table"},
      {file_with(R"("normalizer": {"type": "Prepend", "prepend": 1})"), "prepend: expected a string but found 1"},
      {file_with(R"("pre_tokenizer": {"type": "UnicodeScripts"})"), R"("UnicodeScripts" is not supported)"},
      {file_with(R"("pre_tokenizer": {"type": "Punctuation", "behavior": "Odd"})"), R"("Odd" is not supported)"},
      {file_with(R"("pre_tokenizer": {"type": "Metaspace", "replacement": ""})"), "expected one character"},
      {file_with(R"("normalizer": {"type": "Replace", "pattern": {"Regex": "(a"}, "content": ""})"),
       R"(normalizer.pattern: "(a" is not a regular expression)"},
      {file_with(R"("decoder": {"type": "CTC"})"), R"(decoder.type: "CTC" is not supported)"},
      {file_with(R"("post_processor": {"type": "BertProcessing"})"), R"("BertProcessing" is not supported)"},
      {file_with(R"("post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "s"}}],
                                       "special_tokens": {"s": {"ids": [9]}}})"),
       "post_processor.special_tokens.s.ids[0]: no token has id 9"},
      {file_with(R"("added_tokens": [{"id": 4}])"), "added_tokens[0].content: expected a string"},
  };
  for (const auto& [file, message] : cases) {
    EXPECT_THAT(input_error_of([&] { load(file); }), AllOf(HasSubstr("tokenizer.json: "), HasSubstr(message))) << file;
  }
}

TEST(Tokenizer, NamesACharacterThatUnigramCannotSpell) {
  const Tokenizer tokenizer = load(model_with(R"("vocab": [["a", -1.5]])"));
  EXPECT_THAT(tokenizer.encode("aa"), ElementsAre(0, 0));
  EXPECT_THAT(input_error_of([&] { tokenizer.encode("ab"); }), HasSubstr(R"(model.unk_id: model.vocab lacks "b")"));
}

TEST(Tokenizer, NamesFaultsInTheConfig) {
  const auto error_with = [](std::string_view config) {
    return input_error_of([&] { load(model_with(kModel), config); });
  };
  EXPECT_THAT(error_with("{"), HasSubstr("tokenizer_config.json: parse error"));
  EXPECT_THAT(error_with(R"({"eos_token": 2})"), HasSubstr("tokenizer_config.json: eos_token: expected a string"));
  EXPECT_THAT(error_with(R"({"added_tokens_decoder": {"x": {}}})"), HasSubstr("x: the key is not a token id"));
}

TEST(Tokenizer, SaysWhichFileIsMissing) {
  const ScratchFolder folder;
  const auto load_folder = [&] { Tokenizer::load(folder.path()); };
  EXPECT_THAT(input_error_of(load_folder), HasSubstr("tokenizer.json is missing; copy"));
  folder.write("tokenizer.model", "");
  EXPECT_THAT(input_error_of(load_folder), HasSubstr("given as tokenizer.model is not supported"));
}

TEST(Tokenizer, RefusesTextItCannotEncode) {
  const auto error_of = [](const std::string& file, const std::string& text) {
    return input_error_of([&] { load(file).encode(text); });
  };
  EXPECT_THAT(error_of(model_with(kModel), "ab\xE2\x96"), HasSubstr("not valid UTF-8 at byte 3"));
  EXPECT_THAT(error_of(model_with(R"("unk_token": "<unk>", )" + std::string(kModel)), "abc"),
              HasSubstr(R"(model.unk_token: "<unk>" should stand for "c")"));
  EXPECT_THAT(
      error_of(file_with(R"("normalizer": {"type": "Replace", "pattern": {"Regex": "(a|aa)+$"}, "content": ""})"),
               std::string(60, 'a') + "b"),
      HasSubstr("normalizer.pattern: the regular expression gave up"));
}

}  // namespace
}  // namespace shardtune::text
