#include "model/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ranges>

#include "base/log.h"
#include "base/spelling.h"
#include "model/adapter_method.h"
#include "model/adapter_targets.h"
#include "model/heads/head_settings.h"
#include "model/modules.h"
#include "weights/pickle.h"
#include "weights/tensor_files.h"

namespace shardtune::model {
namespace {

constexpr const char* kGateUpPattern = R"(.*\.gate_up_proj)";

Settings read_adapter_config(const fs::path& folder) {
  if (!fs::exists(folder / kAdapterConfigFile)) {
    throw InputError("{} is missing; name a folder that holds a PEFT adapter{}", (folder / kAdapterConfigFile).string(),
                     fs::exists(folder / "adapter") ? ", such as " + (folder / "adapter").string() : "");
  }
  return Settings(folder / kAdapterConfigFile);
}

// The patterns are then these and no others.
bool has_doubled_gate_up(const Settings& settings) {
  const auto doubles = [&](const char* key, double usual) {
    const Json pattern = settings.json().value(key, Json());
    return pattern.is_object() && pattern.size() == 1 && pattern.value(kGateUpPattern, Json()) == 2 * usual;
  };
  return doubles("rank_pattern", settings.number("r", 8)) && doubles("alpha_pattern", settings.number("lora_alpha", 8));
}

void check_can_be_trained(const Settings& settings) {
  check_lora_on_unchanged_base(settings);
  if (settings.json().value("init_lora_weights", Json()) == "mica")
    settings.fail("init_lora_weights", "is \"mica\", which keeps one factor frozen; `shardtune merge` this adapter");
  for (const auto& [key, value] : settings.json().items()) {
    if ((key == "rank_pattern" || key == "alpha_pattern") && has_doubled_gate_up(settings)) continue;
    const bool only_merges = key == "rank_pattern" || key == "alpha_pattern" || key == "lora_bias";
    if (is_set(value) && (only_merges || names_other_method(key))) {
      settings.fail(key, fmt::format("is set, which shardtune does not support; use a plain LoRA or DoRA adapter{}",
                                     only_merges ? ", or `shardtune merge` this one" : ""));
    }
  }
  if (settings.number("lora_dropout", 0) >= 1) settings.fail("lora_dropout", "must be below 1");
}

constexpr const char* kTokenIndices = "trainable_token_indices";

bool are_distinct_tokens(const std::vector<int64_t>& ids, const Config& config) {
  const std::set<int64_t> distinct(ids.begin(), ids.end());
  return !ids.empty() && distinct.size() == ids.size() && *distinct.begin() >= 0 &&
         *distinct.rbegin() < config.vocabulary;
}

void add_token_rows(const std::vector<std::string>& given, const Config& config, Adapter& adapter) {
  if (given.empty() || given == std::vector<std::string>{"none"}) return;
  std::vector<int64_t> ids(given.size(), -1);
  for (size_t i = 0; const std::string& text : given) {
    int64_t& id = ids[i++];
    if (std::from_chars(text.data(), text.data() + text.size(), id).ptr != text.data() + text.size()) id = -1;
  }
  if (!are_distinct_tokens(ids, config)) {
    throw InputError("lora.token_rows is [{}]; list token ids below {}, each once, or give auto or none",
                     fmt::join(given, ", "), config.vocabulary);
  }
  if (adapter.whole.contains(config.embedding_module()) || adapter.whole.contains(kHeadModule))
    throw InputError("lora.token_rows names rows of a module in lora.modules_to_save; leave out one of the two");
  adapter.token_rows[config.embedding_module()] = ids;
  if (!config.tied && config.head.outputs == 0) adapter.token_rows[kHeadModule] = ids;
}

// Finds what an adapter's tensors are for. They say which modules it has, whichever of PEFT's many keys chose them.
class TensorSorter {
 public:
  TensorSorter(const fs::path& folder, const Settings& settings, const Config& config)
      : folder_(folder),
        settings_(settings),
        embedding_(config.embedding_module()),
        file_(open(folder)),
        config_(config) {
    for (std::string& name : file_.names()) unused_.insert(std::move(name));
  }

  void sort_into(Adapter& adapter, Config& config) {
    // Backwards, since the name of a stack's factors depends on whether the next one is adapted.
    const std::vector<Module> modules = config.layer_modules();
    for (const Module& module : modules | std::views::reverse) {
      const std::string& path = module.name.path;
      if (!module.is_linear() || (module.is_stack() && !is_listed_parameter(path))) continue;
      const std::string owner = adapter.owner_of_factors(path);
      if (take(owner, kFactorA) + take(owner, kFactorB) == 0) continue;
      adapter.modules.insert(path);
      if (adapter.dora) take(path, kMagnitude);
    }
    if (config.has_experts()) refuse_a_module_for_each_expert();
    const int64_t outputs = rows_of(kScoreModule);
    if (outputs > 0 && (outputs != config.head.outputs || fs::exists(folder_ / kHeadConfigFile))) {
      config.head = read_adapter_head(folder_, outputs);
    }
    take_whole_modules(adapter, config);
    if (is_set(settings_.json().value(kTokenIndices, Json()))) take_token_rows(adapter, config);
    if (!unused_.empty() || adapter.modules.empty()) {
      throw InputError("{}: {}; use a plain LoRA or DoRA adapter that was made for this model",
                       (folder_ / kAdapterWeightsFile).string(),
                       unused_.empty() ? "it has no LoRA factors"
                                       : *unused_.begin() +
                                             " belongs to no linear module of the model's layers, and "
                                             "to none of `modules_to_save`");
    }
    if (const int64_t rows = rows_of(embedding_); rows > 0) config.vocabulary = rows;
    adapter.keeps_tie = keeps_tie(adapter);
  }

 private:
  static weights::TensorFiles open(const fs::path& folder) {
    if (!fs::exists(folder / kAdapterWeightsFile)) weights::refuse_pickle_in(folder);
    return weights::TensorFiles::open_file(folder / kAdapterWeightsFile);
  }

  std::string spelled(const std::string& name) const { return name_in_adapter(config_, file_, kPeftPrefix + name); }
  std::string weight_of(const std::string& module) const { return spelled(module + ".weight"); }

  size_t take(const std::string& module, const char* suffix) { return unused_.erase(spelled(module + suffix)); }

  // The names of the factors do not tell an adapter of one stack from that of the other.
  bool is_listed_parameter(const std::string& path) const {
    const auto names_it = [&](const Json& entry) {
      return entry.is_string() && std::ranges::any_of(config_.spellings(path), [&](const std::string& own) {
               return ("." + own).ends_with("." + entry.get<std::string>());
             });
    };
    return std::ranges::any_of(settings_.json().value("target_parameters", Json()), names_it);
  }

  void refuse_a_module_for_each_expert() const {
    for (const std::string& name : unused_) {
      if (name.find(".experts.0.") == name.npos) continue;
      throw InputError(
          "{}: {} is of a module for one expert, as transformers 4 had them; load and save the adapter with "
          "transformers 5 and PEFT, or `shardtune merge` it",
          (folder_ / kAdapterWeightsFile).string(), name);
    }
  }

  int64_t rows_of(const std::string& module) const {
    const weights::TensorInfo* info = file_.find(weight_of(module));
    return info != nullptr && info->shape.size() == 2 && info->elements() > 0 ? info->shape.front() : 0;
  }

  void take_whole_modules(Adapter& adapter, const Config& config) {
    const Json names = settings_.json().value("modules_to_save", Json());
    if (!std::ranges::all_of(names, &Json::is_string)) settings_.fail("modules_to_save", "must be a list of names");
    for (const std::string& path : module_paths(config)) {
      const bool has_weight = unused_.contains(weight_of(path));
      // Older versions of PEFT also saved input_layernorm for "norm".
      const auto means_it = [&](const Json& entry) {
        const auto& name = entry.get_ref<const std::string&>();
        return ends_as(path, name) || (has_weight && path.ends_with(name));
      };
      const bool listed = path == kScoreModule || std::ranges::any_of(names, means_it);
      if (listed && !has_weight && path != kScoreModule) {
        settings_.fail("modules_to_save",
                       fmt::format("names {}, but the adapter has no weight for it; save it again", path));
      }
      // PEFT saves a resized embedding and head even if they are frozen, and then its wrappers' copies too.
      const bool is_resized = (path == embedding_ || path == kHeadModule) && rows_of(embedding_) > 0;
      if (!has_weight || (!listed && !is_resized)) continue;
      adapter.whole[path] = listed;
      for (const char* suffix : {".weight", ".bias", ".original_module.weight", ".modules_to_save.weight",
                                 ".modules_to_save.default.weight"}) {
        take(path, suffix);
      }
    }
  }

  // PEFT lists them for each module by the end of its path, or else for the embedding.
  std::vector<int64_t> listed_tokens(const std::string& module, const Config& config) const {
    const Json& listed = settings_.json().at(kTokenIndices);
    Json ids = listed.is_array() && module == embedding_ ? listed : Json();
    for (const auto& [name, own] : listed.items()) {
      if (listed.is_object() && ends_as(module, name)) ids = own;
    }
    if (ids.is_null()) return {};
    if (ids.is_array() && std::ranges::all_of(ids, &Json::is_number_integer) && are_distinct_tokens(ids, config))
      return ids;
    settings_.fail(kTokenIndices, fmt::format("must list token ids below {}, each once", config.vocabulary));
  }

  void take_token_rows(Adapter& adapter, const Config& config) {
    for (const std::string& module : {embedding_, std::string(kHeadModule)}) {
      std::vector<int64_t> ids = listed_tokens(module, config);
      if (ids.empty()) continue;
      if (take(module, kTokenRows) == 0)
        settings_.fail(kTokenIndices,
                       fmt::format("names {}, but the adapter has no rows for it; save it again", module));
      adapter.token_rows[module] = std::move(ids);
    }
    if (adapter.whole.contains(embedding_) || adapter.whole.contains(kHeadModule) ||
        (config.tied && adapter.token_rows.contains(kHeadModule))) {
      settings_.fail(kTokenIndices,
                     "is set for a tied head or beside a whole embedding, which shardtune does not support; "
                     "`shardtune merge` this adapter");
    }
    if (config.tied) take(kHeadModule, kTokenRows);
  }

  // A module that PEFT trains is a copy, which leaves the other of the pair as it was.
  bool keeps_tie(const Adapter& adapter) const {
    const bool has_head = adapter.whole.contains(kHeadModule);
    if (!adapter.whole.contains(embedding_)) return !has_head;
    const bool trains_either = adapter.whole.at(embedding_) || (has_head && adapter.whole.at(kHeadModule));
    if (trains_either && !(adapter.whole.at(embedding_) && settings_.flag("ensure_weight_tying", false))) return false;
    return !has_head || file_.same_contents(weight_of(embedding_), weight_of(kHeadModule));
  }

  const fs::path& folder_;
  const Settings& settings_;
  std::string embedding_;
  weights::TensorFiles file_;
  const Config& config_;
  std::set<std::string> unused_;
};

}  // namespace

AdapterBase AdapterBase::read(const fs::path& adapter_folder) {
  const Settings settings = read_adapter_config(adapter_folder);
  return {settings.text("base_model_name_or_path", ""), settings.text("revision", "")};
}

Adapter Adapter::from_options(const LoraOptions& options, const Config& config) {
  Adapter adapter{.rank = options.rank,
                  .alpha = options.alpha,
                  .rank_stabilised = options.rslora,
                  .dropout = options.dropout,
                  .dora = options.dora};
  adapter.modules = choose_targets(config, options.targets, options.dora);
  const std::vector<std::string> whole =
      choose_modules(config, options.modules_to_save, ends_as, "lora.modules_to_save");
  for (const Module& module : whole.empty() ? std::vector<Module>() : config.layer_modules()) {
    if (!module.is_lone_tensor() || std::ranges::count(whole, module.name.path) == 0) continue;
    throw InputError(
        "lora.modules_to_save reaches {}, which is no module that PEFT can copy; name the modules beside it, or "
        "use lora.rank=0 with train.freeze",
        module.name.path);
  }
  for (const std::string& path : whole) {
    adapter.whole[path] = true;
    adapter.modules.erase(path);
  }
  if (adapter.modules.empty()) {
    throw InputError("lora.modules_to_save leaves none of lora.targets to adapt; use lora.rank=0 with train.freeze");
  }
  add_token_rows(options.token_rows, config, adapter);
  adapter.keeps_tie = adapter.whole.contains(config.embedding_module()) == adapter.whole.contains(kHeadModule);
  return adapter;
}

Adapter Adapter::read(const fs::path& folder, Config& config) {
  const Settings settings = read_adapter_config(folder);
  check_can_be_trained(settings);
  Adapter adapter{.rank = settings.size("r", 8),
                  .alpha = settings.number("lora_alpha", 8),
                  .rank_stabilised = settings.flag("use_rslora", false),
                  .doubles_gate_up = has_doubled_gate_up(settings),
                  .dropout = settings.number("lora_dropout", 0),
                  .dora = settings.flag("use_dora", false)};
  TensorSorter(folder, settings, config).sort_into(adapter, config);
  return adapter;
}

void Adapter::write_config(const fs::path& folder, const AdapterBase& base, const Config& config) const {
  const bool scores = config.head.outputs > 0;
  const PeftTargets peft = peft_targets(config, modules);
  const auto as_written = [](double value) {
    return value == std::floor(value) ? Json(std::llround(value)) : Json(value);
  };
  Json json = {
      {"peft_type", "LORA"},
      {"task_type", scores ? "SEQ_CLS" : "CAUSAL_LM"},
      {"base_model_name_or_path", base.name},
      {"revision", base.revision.empty() ? Json() : Json(base.revision)},
      {"r", rank},
      // Other readers expect an integer where it is one.
      {"lora_alpha", as_written(alpha)},
      {"use_rslora", rank_stabilised},
      {"use_dora", dora},
      // PEFT has no dropout for parameters, and would refuse to load the adapter.
      {"lora_dropout", peft.parameters.empty() ? dropout : 0},
      {"target_modules", peft.modules},
      {"bias", "none"},
      {"inference_mode", true},
  };
  if (!peft.parameters.empty()) json["target_parameters"] = peft.parameters;
  if (config.is_wrapped()) {
    // The other parts have modules of the same names. On the text model's own class, where PEFT would find none of the
    // tensors and only warn, it now finds no module, and stops.
    json["exclude_modules"] = R"((?!model\.language_model\.).*)";
  }
  if (config.is_wrapped() && !scores) {
    // Only without a task do PEFT's auto classes load the class that is named.
    json["task_type"] = nullptr;
    json["auto_mapping"] = {{"base_model_class", config.family->language_model_class},
                            {"parent_library", "transformers"}};
  }
  if (doubles_gate_up) {
    json["rank_pattern"][kGateUpPattern] = 2 * rank;
    json["alpha_pattern"][kGateUpPattern] = as_written(2 * alpha);
  }
  const auto is_transposed = [](const Module& module) {
    return module.kind == Module::Kind::kTransposedLinear && !module.is_stack();
  };
  if (std::ranges::any_of(config.layer_modules(), is_transposed)) json["fan_in_fan_out"] = true;
  const auto short_name = [&](const std::string& path) {
    return path == config.embedding_module() ? last_part(path) : path;
  };
  // PEFT ties its copies if one is listed as embed_tokens, or failing that as lm_head, and the other is not so listed.
  const bool names_tie_by_head = short_name(config.embedding_module()) != "embed_tokens";
  for (const auto& [path, trained] : whole) {
    if (!trained || (path == kHeadModule && config.tied && !names_tie_by_head)) continue;
    json["modules_to_save"].push_back(short_name(path));
    if (path == config.embedding_module() && config.tied && !scores) json["ensure_weight_tying"] = true;
  }
  for (const auto& [path, ids] : token_rows) json[kTokenIndices][short_name(path)] = ids;
  write_json_file(folder / kAdapterConfigFile, json);
  if (scores) write_adapter_head(config.head, folder);
}

int64_t Adapter::rank_of(const std::string& module) const {
  return doubles_gate_up && last_part(module) == kGateUpStack ? 2 * rank : rank;
}

float Adapter::scale_of(const std::string& module) const {
  const auto own = static_cast<double>(rank_of(module));
  return static_cast<float>(alpha * (own / static_cast<double>(rank)) / (rank_stabilised ? std::sqrt(own) : own));
}

std::string Adapter::owner_of_factors(const std::string& module) const {
  const std::string parent = module.substr(0, module.rfind('.'));
  if (last_part(parent) != "experts") return module;
  const bool is_inner = last_part(module) != kDownStack && modules.contains(parent + "." + kDownStack);
  return is_inner ? parent + ".base_layer" : parent;
}

std::vector<std::string> Adapter::targets(const Config& config) const {
  PeftTargets peft = peft_targets(config, modules);
  for (const std::string& name : peft.parameters) peft.modules.push_back(name);
  return peft.modules;
}

}  // namespace shardtune::model
