#include "export/model_plan.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/log.h"
#include "base/quantity.h"
#include "export/base_names.h"
#include "export/merge_plan.h"
#include "export/model_card.h"
#include "hub/upload.h"
#include "model/adapter.h"
#include "model/heads/head_settings.h"
#include "model/settings_file.h"
#include "text/tokenizer.h"

namespace shardtune::exporting {
namespace {

using ops::DType;

void check_rope_type(const model::Settings& config) {
  // Other architectures, and models with code of their own, may define more types.
  constexpr std::array kRopeTypes = {"default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional"};
  if (config.text("model_type", "") != "llama" || config.has("auto_map")) return;
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const model::Settings rope = config.section(key);
    const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
    const std::string type = rope.text(type_key, "default");
    if (std::ranges::count(kRopeTypes, type) == 0) {
      rope.fail(type_key, fmt::format("is {:?}, a RoPE type that transformers does not know; correct it", type));
    }
  }
}

DType commonest_type(const std::vector<TensorPlan>& tensors, const std::string& model) {
  std::map<DType, int64_t> elements;
  for (const TensorPlan& tensor : tensors) {
    if (const std::optional<DType> type = weights::float_type(tensor.info.type))
      elements[*type] += tensor.info.elements();
  }
  if (elements.empty()) throw InputError("{} has no tensor in F32, BF16 or F16; use another copy of the model", model);
  return std::ranges::max_element(elements, {}, [](const auto& entry) { return entry.second; })->first;
}

// Tokens were added for training, but their rows were not saved.
void warn_of_tokens_without_rows(const Source& base, const Source& adapter, const Json& config) {
  const fs::path own = adapter.folder / "tokenizer.json";
  const Json rows = text_settings(config).value("vocab_size", Json());
  std::error_code absent;
  if (!rows.is_number_integer() || !fs::exists(own) ||
      fs::file_size(own) == fs::file_size(base.folder / "tokenizer.json", absent))
    return;
  try {
    const int64_t tokens = text::Tokenizer::load(adapter.folder).size();
    if (tokens <= rows.get<int64_t>()) return;
    log::warn("the tokenizer of {} has {}, but the model has only {}; save the adapter with save_embedding_layers=True",
              adapter.name, counted(tokens, "token"), counted(rows.get<int64_t>(), "row"));
  } catch (const InputError&) {
    return;  // Of a kind that shardtune only copies.
  }
}

void warn_of_tokenizer(const ModelInputs& inputs, const Source& adapter, int64_t rows) {
  const bool has_own = tokenizer_folder(inputs.base, &adapter) == adapter.folder;
  log::info("The adapter resizes the vocabulary to {}", counted(rows, "token"));
  if (has_own) return;
  log::warn("{} has no tokenizer, so the base's is used, without any token that was added; save the tokenizer there",
            adapter.name);
}

// A model's file may be a link to any file of the user's.
void check_for_token(const SmallFiles& files, const std::string& model) {
  const hub::Settings settings = hub::Settings::from_environment();
  for (const auto& [name, contents] : files) {
    if (!hub::holds_token(contents, settings)) continue;
    throw InputError("{} of {} or its adapter contains your Hub token, so nothing was written; remove that file", name,
                     model);
  }
}

}  // namespace

void name_type_in_config(Json& config, DType type) {
  const char* name = type == DType::kBF16 ? "bfloat16" : type == DType::kF16 ? "float16" : "float32";
  // transformers 4 reads the one key, and 5 prefers the other.
  for (const char* key : {"torch_dtype", "dtype"}) {
    config[key] = name;
    for (Json& part : config) {
      if (part.is_object() && part.contains(key)) part[key] = name;
    }
  }
}

ModelPlan ModelPlan::of(const ModelInputs& inputs, std::optional<DType> type) {
  const Source& base = inputs.base;
  const Source* adapter = inputs.adapter ? &*inputs.adapter : nullptr;
  const model::Settings settings(base.folder / "config.json");
  check_can_be_decoded(settings, base);
  check_rope_type(settings);
  Json config = settings.json();
  ModelPlan plan{.identity = base.identity,
                 .name = short_name(inputs.origin ? inputs.origin->name : base.name),
                 .activity = adapter != nullptr ? "Merging" : "Exporting",
                 .config_folder = base.folder,
                 .tokenizer_folder = exporting::tokenizer_folder(base, adapter)};
  if (adapter != nullptr) {
    MergePlan merge = plan_merge(base, *adapter, config);
    if (merge.new_vocabulary) warn_of_tokenizer(inputs, *adapter, *merge.new_vocabulary);
    plan.tensors = std::move(merge.tensors);
    plan.identity += adapter->identity + read_file(adapter->folder / model::kAdapterConfigFile);
  } else {
    for (const auto& [name, tensor] : base.tensors) plan.tensors.push_back({tensor.info, tensor});
  }
  std::ranges::sort(plan.tensors, [](const TensorPlan& first, const TensorPlan& second) {
    return strverscmp(first.info.name.c_str(), second.info.name.c_str()) < 0;
  });
  settle_decoded_types(base, config, plan.tensors);
  const auto overflows_own_type = [&] {
    return commonest_type(plan.tensors, base.name) == DType::kF16 &&
           !model::suits_fp16(model::read_adapter_head_scale(adapter->folder));
  };
  if (!type && adapter != nullptr && overflows_own_type()) type = DType::kF32;
  if (type) convert_types(base, config, *type, plan.tensors);
  if (!type && inputs.saved_types) convert_types(*inputs.saved_types, plan.tensors);
  plan.type = commonest_type(plan.tensors, base.name);

  name_type_in_config(config, plan.type);
  config.erase("_name_or_path");
  plan.files = companion_files(base, adapter, config);
  settle_chat_template(plan.files, inputs.default_system);
  if (inputs.origin && !inputs.origin->folder.empty()) plan.files.merge(licence_files(inputs.origin->folder));
  if (adapter != nullptr) warn_of_tokens_without_rows(base, *adapter, config);
  plan.files["config.json"] = config.dump(2) + "\n";
  plan.files["README.md"] = model_card(inputs, plan);
  check_for_token(plan.files, base.name);
  return plan;
}

ModelPlan ModelPlan::of_adapter(const Source& adapter, DType type) {
  ModelPlan plan{.is_adapter = true,
                 .files = own_companions(adapter.folder),
                 .type = type,
                 .identity = adapter.identity,
                 .activity = "Exporting"};
  for (const auto& [name, tensor] : adapter.tensors) {
    plan.tensors.push_back({tensor.info, tensor});
    plan.tensors.back().info.type = weights::type_name(type);
  }
  plan.files[model::kAdapterConfigFile] = read_file(adapter.folder / model::kAdapterConfigFile);
  check_for_token(plan.files, adapter.name);
  return plan;
}

}  // namespace shardtune::exporting
