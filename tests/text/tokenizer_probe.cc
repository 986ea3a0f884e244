// tokenizer_probe FOLDER: reads {"encode": [TEXT...], "decode": [[ID...]...]} from standard input, and prints what the
// folder's tokenizer makes of them.
#include <cstdio>

#include "base/error.h"
#include "base/json.h"
#include "text/tokenizer.h"

namespace shardtune::text {
namespace {

Json describe(const Tokenizer& tokenizer) {
  Json added = Json::array();
  for (TokenId id = 0; id < tokenizer.size(); ++id) {
    if (tokenizer.is_added(id)) added.push_back({id, tokenizer.token_text(id).value_or(""), tokenizer.is_special(id)});
  }
  return {{"size", tokenizer.size()},
          {"start", tokenizer.start_tokens()},
          {"eos", tokenizer.eos_id().value_or(-1)},
          {"roles", tokenizer.special_tokens()},
          {"added", added}};
}

Json answer(const Tokenizer& tokenizer, const Json& request) {
  Json encoded = Json::array();
  for (const Json& item : request.at("encode")) {
    const auto& text = item.get_ref<const std::string&>();
    const Encoding encoding = tokenizer.encode_with_spans(text);
    expect(tokenizer.encode(text) == encoding.ids, "the same ids with spans and without");
    std::vector<size_t> bounds;
    for (const TextSpan span : encoding.spans) bounds.insert(bounds.end(), {span.begin, span.end});
    encoded.push_back({{"ids", encoding.ids}, {"bounds", bounds}, {"text", tokenizer.decode(encoding.ids, false)}});
  }
  Json decoded = Json::array();
  for (const Json& item : request.at("decode")) {
    const auto ids = item.get<std::vector<TokenId>>();
    decoded.push_back(Json::array({tokenizer.decode(ids, false), tokenizer.decode(ids, true)}));
  }
  Json reply = describe(tokenizer);
  reply["encoded"] = std::move(encoded);
  reply["decoded"] = std::move(decoded);
  return reply;
}

}  // namespace
}  // namespace shardtune::text

int main(int argc, char** argv) {
  using namespace shardtune;
  try {
    expect(argc == 2, "a folder as the only argument");
    const auto tokenizer = text::Tokenizer::load(argv[1]);
    std::puts(text::answer(tokenizer, read_json_object("/dev/stdin")).dump().c_str());
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
  }
}
