#include "export/score_head.h"

#include <algorithm>

#include "model/architecture.h"
#include "model/heads/head_settings.h"

namespace shardtune::exporting {

std::optional<std::string> take_score_head(const Source& adapter, const PeftConfig& peft, const BaseNames& names,
                                           Source& base, Json& config) {
  const auto saved = adapter.tensors.find(std::string(model::kPeftPrefix) + model::kScoreName);
  if (peft.settings().text("task_type", "") != "SEQ_CLS" || saved == adapter.tensors.end()) return std::nullopt;
  const model::Family* const family = model::find_family(names.model_type());
  if (family == nullptr || family->classifier_class.empty()) return std::nullopt;

  // A tied pair may be stored under the head's name alone.
  const std::string loaded_name = fmt::format("{}.weight", family->embedding);
  const std::string embedding_name = names.find(loaded_name).value_or(loaded_name);
  if (const auto head = base.tensors.extract(names.find(model::kHeadName).value_or("")))
    base.tensors.emplace(embedding_name, head.mapped());
  const auto embedding = base.tensors.find(embedding_name);
  const StoredTensor& score = saved->second;
  if (embedding == base.tensors.end() || score.info.shape.size() != 2 || score.cols() != embedding->second.cols()) {
    throw InputError("{}: {} does not fit the width of {}; check that this is the adapter's base model", adapter.name,
                     saved->first, base.name);
  }
  const auto earlier = base.tensors.find(model::kScoreName);
  const bool keeps_labels = earlier != base.tensors.end() && earlier->second.rows() == score.rows() &&
                            !fs::exists(adapter.folder / model::kHeadConfigFile);
  if (!keeps_labels) model::make_classifier(*family, model::read_adapter_head(adapter.folder, score.rows()), config);
  base.tensors[model::kScoreName] = score;
  return embedding->second.info.type;
}

}  // namespace shardtune::exporting
