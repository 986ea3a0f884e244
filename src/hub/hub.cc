#include "hub/hub.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include "base/json.h"
#include "base/log.h"
#include "base/near_path.h"
#include "base/spelling.h"
#include "base/untrusted_json.h"
#include "hub/names.h"
#include "hub/repo.h"
#include "hub/web_address.h"

namespace shardtune::hub {
namespace {

constexpr const char* kConfig = "config.json";
constexpr const char* kSingleWeights = "model.safetensors";
constexpr const char* kWeightsIndex = "model.safetensors.index.json";

// Without one of these that the model has, samples or stop tokens would differ.
constexpr std::array kSettingsThatMatter = {"generation_config.json",  "tokenizer.json",
                                            "tokenizer_config.json",   "chat_template.jinja",
                                            "special_tokens_map.json", "added_tokens.json"};
// Older forms of the same facts. A model that needs one fails without it.
constexpr std::array kOlderSettings = {"chat_template.json", "vocab.json", "merges.txt", "tokenizer.model"};

// A template beside the default one, such as that for chats with tools.
bool is_named_template(const std::string& file) {
  const fs::path path = file;
  return is_safe_path(file) && path.parent_path() == "additional_chat_templates" && path.extension() == ".jinja";
}

[[noreturn]] void fail_as_missing_folder(const std::string& name, std::string_view also) {
  throw InputError(
      "the model folder {} does not exist{}; {}", name, also,
      near_path_or(name, fmt::format("name a folder that holds {}, or a Hub id as in owner/name", kConfig)));
}

std::set<std::string> files_in_index(const fs::path& path) {
  const nlohmann::json index = read_large_table(path);
  if (!index.contains("weight_map") || !index["weight_map"].is_object() || index["weight_map"].empty()) {
    throw InputError("{} has no weight_map that names the weights' files; use another copy of the model",
                     path.string());
  }
  std::set<std::string> files;
  for (const nlohmann::json& file : index["weight_map"]) {
    const std::string name = file.is_string() ? file.get<std::string>() : "";
    if (!is_safe_path(name) || !name.ends_with(".safetensors")) {
      throw InputError("{} names {}, which is not a safetensors file inside the model; use another copy of the model",
                       path.string(), file.dump());
    }
    files.insert(name);
  }
  return files;
}

}  // namespace

ModelSource::ModelSource(std::string name, const std::string& revision) : name_(std::move(name)) {
  const ModelName named = without_web_address(name_, revision);
  const bool is_address = std::exchange(name_, named.name) != named.name;
  folder_ = name_;
  if (name_.empty()) throw InputError("the model's name is empty; name a folder, or a Hub id as in owner/name");
  std::error_code error;
  const fs::file_status status = fs::status(folder_, error);
  if (fs::is_directory(status) && !is_address) return;
  if (fs::exists(status) && !is_address) {
    throw InputError("the model {} is a file, not a folder; name the folder that holds {} and the weights", name_,
                     kConfig);
  }
  if (!is_repo_id(name_)) {
    if (error == std::errc::permission_denied) {
      throw InputError("cannot read the model folder {}: {}; check its permissions", name_, error.message());
    }
    fail_as_missing_folder(name_, "");
  }

  // "runs/first" is a valid id too, but beside a folder "runs" it is more likely a path.
  const std::optional<fs::path> near = is_address ? std::nullopt : near_path(folder_);
  const fs::path owner = folder_.parent_path();
  const bool may_be_path = near || (!is_address && (owner == "runs" || fs::is_directory(owner, error)));
  const auto as_missing_folder = [&](const std::exception& cause) {
    return fmt::format("the model folder {} does not exist{}; as a Hub id: {}", name_,
                       near ? fmt::format(" (did you mean {}?)", shell_quote(near->string())) : "", cause.what());
  };
  const Settings settings = Settings::from_environment();
  try {
    repo_ = std::make_shared<Repo>(settings, name_, named.revision);
  } catch (const UnknownRepo&) {
    // No token would help with a name that has no owner.
    if (!may_be_path && (is_address || !owner.empty())) throw;
    fail_as_missing_folder(name_, ", and the Hub has no such model");
  } catch (const Denied& cause) {
    // Some mirrors refuse an id that they do not know. But a gated model may well be named like a folder.
    if (near && (owner.empty() || owner == "runs")) fail_as_missing_folder(name_, ", and the Hub refuses that id");
    if (!may_be_path) throw;
    throw InputError("{}", as_missing_folder(cause));
  } catch (const Unreachable& cause) {
    if (!may_be_path) throw;
    if (near) throw InputError("{}", as_missing_folder(cause));
    throw Unreachable("{}", as_missing_folder(cause));
  } catch (const InputError& cause) {
    if (!may_be_path) throw;
    throw InputError("{}", as_missing_folder(cause));
  }
  folder_ = repo_->folder();
  commit_ = repo_->commit();
}

void ModelSource::fetch_settings() const {
  if (!repo_) return;
  if (!repo_->contains(kConfig)) {
    throw InputError("{} has no {}, so it is not a model in the transformers format; name one that is", name_, kConfig);
  }
  std::vector<std::string> files(kSettingsThatMatter.begin(), kSettingsThatMatter.end());
  files.insert(files.end(), kOlderSettings.begin(), kOlderSettings.end());
  std::ranges::copy_if(repo_->known_files(), std::back_inserter(files),
                       [](const std::string& file) { return is_named_template(file) || is_processor_file(file); });
  // Last, so that an interrupted fetch never passes for a whole one offline.
  files.emplace_back(kConfig);
  std::erase_if(files, [&](const std::string& file) { return repo_->is_settled(file); });

  for (const std::string& file : files) {
    // Another tool may have filled the cache, with just the files that it needed.
    const bool is_optional = std::ranges::count(kOlderSettings, file) > 0 || is_processor_file(file);
    if (!is_optional || repo_->is_online()) {
      repo_->fetch(file);
    } else if (is_processor_file(file)) {
      log::warn("{} of {} is not cached, so a result will lack it; run once with the Hub in reach", file, name_);
    }
  }
  repo_->remember_revision();
}

void ModelSource::fetch_matching(const std::function<bool(const std::string&)>& wanted) const {
  if (!repo_) return;
  std::set<std::string> files = repo_->is_online() ? repo_->files() : repo_->cached_files();
  // An adapter may have a tokenizer or template of its own.
  if (!repo_->is_online()) {
    files.insert(kSettingsThatMatter.begin(), kSettingsThatMatter.end());
    std::ranges::copy_if(repo_->known_files(), std::inserter(files, files.end()), is_named_template);
  }
  for (const std::string& file : files) {
    const bool is_at_top = is_safe_path(file) && file.find('/') == std::string::npos;
    if ((is_at_top || is_named_template(file)) && wanted(file)) repo_->fetch(file);
  }
  repo_->remember_revision();
}

void ModelSource::fetch_weights() const {
  if (!repo_) return;
  if (!repo_->is_cached(kWeightsIndex) && repo_->contains(kSingleWeights)) {
    repo_->fetch(kSingleWeights);
  } else if (!repo_->is_cached(kSingleWeights)) {
    if (!repo_->contains(kWeightsIndex)) {
      throw InputError(
          "{} has neither {} nor {}; only safetensors weights are read, so convert it with transformers' "
          "save_pretrained and name that folder",
          name_, kSingleWeights, kWeightsIndex);
    }
    repo_->fetch(kWeightsIndex);
    const std::set<std::string> files = files_in_index(folder_ / kWeightsIndex);
    for (const std::string& file : files) {
      if (!repo_->contains(file)) {
        throw InputError("{} lacks {}, which its {} names; use another copy of the model", name_, file, kWeightsIndex);
      }
    }
    for (const std::string& file : files) repo_->fetch(file);
  }
  repo_->remember_revision();
}

}  // namespace shardtune::hub
