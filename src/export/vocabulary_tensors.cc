#include "export/vocabulary_tensors.h"

#include <algorithm>

#include "base/log.h"
#include "base/wrap.h"

namespace shardtune::exporting {
namespace {

constexpr const char* kTieKey = "tie_word_embeddings";

// The shortest name with one of these ends, in the language model if there is one. Towers for images and sound have
// embeddings too.
std::string find_weight(const StoredTensors& tensors, std::initializer_list<std::string_view> modules) {
  const auto remoteness = [](const std::string& name) {
    return std::pair(name.find("language_model.") == name.npos, name.size());
  };
  std::string found;
  for (const auto& [name, tensor] : tensors) {
    const auto is_its_end = [&](std::string_view module) {
      return ("." + name).ends_with(fmt::format(".{}.weight", module));
    };
    if (std::ranges::any_of(modules, is_its_end) && (found.empty() || remoteness(name) < remoteness(found)))
      found = name;
  }
  return found;
}

bool are_alike(const TensorPlan& first, const TensorPlan& second) {
  if (first.a || second.a || first.replaced_rows != second.replaced_rows) return false;
  if (first.replacement && !same_values(first.replacement, second.replacement)) return false;
  return first.start.info.name == second.start.info.name || same_values(first.start, second.start);
}

}  // namespace

VocabularyTensors::VocabularyTensors(const Json& config, Source& base)
    : embedding_(find_weight(base.tensors, {"embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings",
                                            "embeddings", "embedding", "tokens_embed", "shared"})),
      head_(find_weight(base.tensors, {"lm_head", "embed_out"})) {
  if (embedding_.empty() && head_.empty()) return;
  for (const std::string& name : {embedding_, head_, head_.substr(0, head_.rfind('.')) + ".bias"}) {
    if (base.tensors.contains(name)) rows_[name] = base.tensors.at(name).rows();
  }
  // Gemma 4 looks each token up in a second table.
  if (const std::string second = find_weight(base.tensors, {"embed_tokens_per_layer"});
      !second.empty() && rows_.contains(embedding_) && base.tensors.at(second).rows() == rows_.at(embedding_)) {
    per_layer_ = second;
    rows_[second] = rows_.at(embedding_);
  }
  const Json text_tie = text_settings(config).value(kTieKey, Json());
  const Json tie = config.value(kTieKey, text_tie);
  if (!embedding_.empty() && !head_.empty()) {
    // If the files hold two different tensors, transformers keeps them apart.
    tied_ = tie == true && same_values(base.tensors.at(embedding_), base.tensors.at(head_));
    return;
  }
  const std::string classes = config.value("architectures", Json::array({"ForCausalLM"})).dump();
  const auto is_a = [&](const char* kind) { return classes.find(kind) != std::string::npos; };
  const bool generates = is_a("CausalLM") || is_a("LMHead") || is_a("ConditionalGeneration");
  tied_ = (tie != false || text_tie == true) && (generates || is_a("MaskedLM"));
  if (!tied_) return;
  // In the others, the tie also decides how the logits are scaled, or the head has a name of its own.
  may_untie_ = generates && config.value("is_encoder_decoder", Json()) != true;
  const Json model_type = config.value("model_type", Json());
  const StoredTensor stored = base.tensors.at(head_.empty() ? embedding_ : head_);
  // transformers 4 saved a wrapper's text model whole, under this name.
  const std::string start = stored.info.name.starts_with("language_model.") ? "language_model." : "";
  if (head_.empty()) {
    added_ = head_ = model_type == "gpt_neox" ? "embed_out.weight" : start + "lm_head.weight";
  } else if (start.empty() && config.contains("text_config")) {
    added_ = embedding_ = "model.language_model.embed_tokens.weight";
  } else {
    added_ = embedding_ = model_type == "gpt2" ? "transformer.wte.weight" : start + "model.embed_tokens.weight";
  }
  base.tensors[added_] = stored;
  rows_[added_] = stored.rows();
}

bool VocabularyTensors::has_a_row_per_token(const std::string& name) const { return rows_.contains(name); }

void VocabularyTensors::share(ChangesByTensor& changes, const PeftConfig& adapter) const {
  if (!tied_) return;
  Changes& embedding = changes[embedding_];
  Changes& head = changes[head_];
  if (!head.frozen) head.frozen = embedding.frozen;
  if (!embedding.frozen) embedding.frozen = head.frozen;
  if (!head.whole && adapter.flag("ensure_weight_tying")) head.whole = embedding.whole;
  const bool head_has_own_change = head.whole || head.a || (head.token_rows && adapter.token_rows(head.module));
  if (embedding.token_rows && !head_has_own_change) {
    head.token_rows = embedding.token_rows;
    head.module = embedding.module;
  }
}

std::optional<int64_t> VocabularyTensors::settle(std::map<std::string, TensorPlan>& plans, Json& config) const {
  const TensorPlan* resized = nullptr;
  for (const auto& [name, before] : rows_) {
    if (plans.at(name).start.rows() != before) resized = &plans.at(name);
  }
  const std::optional<int64_t> rows = resized == nullptr ? std::nullopt : std::optional(resized->start.rows());
  for (const auto& [name, plan] : plans) {
    if (resized == nullptr || !has_a_row_per_token(name) || plan.start.rows() == rows) continue;
    throw InputError("the adapter gives {} {} rows but leaves {} with {}; save it again with {}", resized->info.name,
                     resized->start.rows(), name, plan.start.rows(),
                     name == per_layer_ ? "that in `modules_to_save`" : "save_embedding_layers=True");
  }
  if (rows) {
    text_settings(config)["vocab_size"] = *rows;
    if (config.contains("vocab_size")) config["vocab_size"] = *rows;
    if (!per_layer_.empty()) text_settings(config)["vocab_size_per_layer_input"] = *rows;
  }

  if (!tied_) return rows;
  if (are_alike(plans.at(embedding_), plans.at(head_))) {
    plans.erase(added_);
    return rows;
  }
  if (!may_untie_) {
    throw InputError(
        "the adapter changes {} but not the head that is tied to it, and this architecture cannot untie "
        "them; use the adapter with PEFT instead",
        embedding_);
  }
  log::summary("The adapter treats the tied embedding and head differently, so both are written and {} is false",
               kTieKey);
  config[kTieKey] = false;
  text_settings(config)[kTieKey] = false;
  return rows;
}

}  // namespace shardtune::exporting
