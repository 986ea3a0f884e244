#include "text/tokenizer/special_tokens.h"

#include <array>
#include <charconv>
#include <utility>

#include "base/log.h"
#include "text/tokenizer/files.h"
#include "text/tokenizer/stage.h"

namespace shardtune::text::tokenizer {
namespace {

// In the order in which transformers numbers those that are new.
constexpr std::array<std::string_view, 7> kStandardRoles{"bos_token", "eos_token", "unk_token", "sep_token",
                                                         "pad_token", "cls_token", "mask_token"};

class Reader {
 public:
  explicit Reader(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  void add_listed(const Field& list) {
    if (list.is_null()) return;
    for (const Field& item : list.items()) add_numbered(item, item["id"].integer());
  }

  void add_keyed_by_id(const Field& object) {
    if (object.is_null()) return;
    std::map<TokenId, Field> in_order;
    for (const auto& [key, field] : object.members()) {
      TokenId id = 0;
      const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
      if (error != std::errc{} || end != key.data() + key.size()) field.fail("the key is not a token id");
      in_order.emplace(id, field);
    }
    for (const auto& [id, field] : in_order) add_numbered(field, id);
  }

  // A key in `first` hides the same key in `second`.
  void add_roles(const Field& first, const Field& second) {
    const auto lookup = [&](std::string_view key) { return first.has(key) ? first[key] : second[key]; };
    for (const std::string_view role : kStandardRoles) add_role(role, lookup(role));
    for (const Field& file : {first, second}) {
      for (const auto& [key, hidden] : file.members()) {
        // Not "add_bos_token" and its like, which are flags.
        const Field field = lookup(key);
        if (key.ends_with("_token") && (field.is_string() || field.is_object())) add_role(key, field);
      }
    }
    for (const std::string_view key : {"extra_special_tokens", "additional_special_tokens"}) {
      const Field extras = lookup(key);
      if (extras.is_object()) {
        for (const auto& [role, field] : extras.members()) add_role(role, field);
      } else if (!extras.is_null()) {
        for (const Field& field : extras.items()) add_special(field);
      }
    }
  }

  void add_default_role(const std::string& role, const std::string& text) {
    tokens_.by_role[role] = add_special(AddedToken{text});
  }

  void add_start_tokens(const Field& post_processor) {
    for (const Field& component : components_of(post_processor, "processors")) {
      const Field type = component["type"];
      if (type.string() == "ByteLevel") continue;  // It only trims spaces off spans.
      if (type.string() == "RobertaProcessing") {
        const std::vector<Field> text_and_id = component["cls"].items();
        if (text_and_id.size() != 2) component["cls"].fail("expected a token and its id");
        tokens_.start.insert(tokens_.start.begin(), known_id(text_and_id.back()));
        continue;
      }
      if (type.string() != "TemplateProcessing")
        type.fail_unsupported("TemplateProcessing, RobertaProcessing or ByteLevel");
      const std::vector<TokenId> ids = ids_before_text(component);
      tokens_.start.insert(tokens_.start.begin(), ids.begin(), ids.end());
    }
  }

  SpecialTokens finish() { return std::move(tokens_); }

 private:
  void add_numbered(const Field& field, TokenId stated_id) {
    const AddedToken token = read_added_token(field);
    const TokenId id = tokens_.added.add(token, vocabulary_).value_or(stated_id);
    if (id == stated_id || std::exchange(warned_, true)) return;
    log::warn("{}: {:?} is listed with id {} but gets id {}, as in transformers", field.place(), token.content,
              stated_id, id);
  }

  // From a string or an object. Returns the token's text.
  std::string add_special(const Field& field) {
    return add_special(field.is_object() ? read_added_token(field, /*special=*/true) : AddedToken{field.string()});
  }

  std::string add_special(AddedToken token) {
    if (const auto id = tokens_.added.find(token.content)) token = *tokens_.added.get(*id);
    token.special = true;
    tokens_.added.add(token, vocabulary_);
    return token.content;
  }

  void add_role(std::string_view role, const Field& field) {
    if (!field.is_null()) tokens_.by_role[std::string(role)] = add_special(field);
  }

  TokenId known_id(const Field& field) const {
    const TokenId id = field.integer();
    if (!vocabulary_.token(id) && tokens_.added.get(id) == nullptr) field.fail(fmt::format("no token has id {}", id));
    return id;
  }

  std::vector<TokenId> ids_before_text(const Field& processor) const {
    std::vector<TokenId> ids;
    for (const Field& item : processor["single"].items()) {
      if (item.has("Sequence")) return ids;
      for (const Field& field : processor["special_tokens"][item["SpecialToken"]["id"].string()]["ids"].items()) {
        ids.push_back(known_id(field));
      }
    }
    processor["single"].fail("has no place for the text");
  }

  const Vocabulary& vocabulary_;
  SpecialTokens tokens_;
  bool warned_ = false;
};

}  // namespace

SpecialTokens read_special_tokens(const fs::path& folder, const Field& tokenizer_json, const Vocabulary& vocabulary) {
  const Field config = read_optional_object(folder / "tokenizer_config.json");
  const Field legacy_map = read_optional_object(folder / "special_tokens_map.json");
  Reader reader(vocabulary);
  reader.add_listed(tokenizer_json["added_tokens"]);
  reader.add_keyed_by_id(config["added_tokens_decoder"]);
  if (config.has("added_tokens_decoder")) {
    reader.add_roles(config, legacy_map);
  } else {
    reader.add_roles(legacy_map, config);
  }
  for (const auto& [role, text] : default_roles(folder)) {
    if (!config.has(role) && !legacy_map.has(role)) reader.add_default_role(role, text);
  }
  reader.add_start_tokens(tokenizer_json["post_processor"]);
  return reader.finish();
}

}  // namespace shardtune::text::tokenizer
