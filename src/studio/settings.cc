#include "studio/settings.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "data/sources/sources.h"
#include "recipe/assignment.h"
#include "recipe/list_text.h"
#include "recipe/mix_entry.h"
#include "recipe/setting.h"
#include "recipe/write.h"
#include "reward/settings.h"
#include "studio/http.h"
#include "studio/key_labels.h"
#include "studio/run_paths.h"

namespace shardtune::studio {
namespace {

using recipe::Key;
using recipe::Type;

constexpr std::array<std::string_view, 9> kCommonKeys = {"model",        "data.train",   "data.validation",
                                                         "lora.rank",    "train.epochs", "train.steps",
                                                         "optimizer.lr", "train.batch",  "data.max_length"};

const char* name_of(Type type) {
  switch (type) {
    case Type::kText:
      return "text";
    case Type::kChoice:
      return "choice";
    case Type::kBoolean:
      return "boolean";
    case Type::kInteger:
      return "integer";
    case Type::kSize:
      return "size";
    case Type::kDuration:
      return "duration";
    case Type::kAddress:
      return "address";
    case Type::kNumber:
      return "number";
    case Type::kNumberPair:
      return "number_pair";
    case Type::kNumbers:
      return "numbers";
    case Type::kNames:
      return "names";
    case Type::kFileOrFraction:
      break;
  }
  return "file_or_fraction";
}

Words texts_in(const recipe::Setting& setting) {
  if (const auto* one = std::get_if<std::string>(&setting)) return {*one};
  return std::holds_alternative<Words>(setting) ? std::get<Words>(setting) : Words();
}

// A folder or a pattern may lead to links, whichever split is taken from it.
void require_files_behind(const std::string& entry, const std::string& key, const Workspace& workspace) {
  std::error_code unreadable;
  if (fs::is_directory(entry, unreadable)) {
    for (fs::recursive_directory_iterator file(entry, unreadable); file != fs::end(file); file.increment(unreadable)) {
      if (file->is_symlink(unreadable) && data::type_of(*file)) workspace.require(*file, key);
    }
  } else if (entry.find_first_of("*?[") != std::string::npos && !entry.starts_with("hf://")) {
    try {
      for (const data::DataFile& file : data::Source::of_training({.train = {entry}}).files(/*may_download=*/false))
        workspace.require(file.path, key);
    } catch (const InputError&) {
      // The run would report what it found out there.
      throw InputError("{}: {} matches no file, or one that holds no data; check the pattern", key, entry);
    }
  }
}

void check_setting(const std::string& name, const std::string& value, const Workspace& workspace) {
  recipe::Assignment assignment = recipe::parse_override(name + "=" + value);
  if (assignment.key->name != name) throw InputError("{} is no key; write {}", name, assignment.key->name);
  if (name == "output") throw InputError("the studio chooses a run's folder; leave out output, and give it a name");
  assignment.place = "";
  const recipe::Setting setting = recipe::parse_setting(assignment);
  for (const std::string& text : texts_in(setting)) {
    const bool is_code = name == "objective.reward" && reward::Entry::parse(text).kind >= reward::Entry::Kind::kCommand;
    if (is_code || name == "objective.reward_command")
      throw InputError("{}: the studio runs no programs or functions as rewards; train from the command line", name);
  }
  if (std::ranges::count(kPathKeys, name) == 0) return;
  for (std::string& path : texts_in(setting)) {
    if (assignment.key->takes_mix) recipe::read_mix_entry(std::string(path), path);
    workspace.require(path, name);
    if (name == "data.train" || name == "data.validation") require_files_behind(path, name, workspace);
  }
}

}  // namespace

std::string setting_text(const std::string& key, const Json& value) {
  if (value.is_string()) return text_field({{key, value}}, key);
  if (value.is_number() || value.is_boolean()) return value.dump();
  if (!value.is_array()) refuse_field(key, "a text, a number, true, false or a list");
  Words items;
  items.reserve(value.size());
  for (const Json& item : value) items.push_back(setting_text(key, item));
  return recipe::list_text(items);
}

Settings settings_in(const Json& body) {
  const Json given = object_field(body, "settings");
  Settings settings;
  for (const auto& [key, value] : given.items()) {
    if (!value.is_null()) settings[key] = setting_text(key, value);
  }
  return settings;
}

Words overrides_of(const Settings& settings) {
  Words words;
  for (const Key& key : recipe::keys()) {
    if (settings.contains(key.name)) words.push_back(key.name + "=" + settings.at(key.name));
  }
  return words;
}

std::map<std::string, Refusal> faults_in(const Settings& settings, const Workspace& workspace) {
  std::map<std::string, Refusal> faults;
  for (const auto& [key, value] : settings) {
    try {
      check_setting(key, value, workspace);
    } catch (const InputError& error) {
      const std::string message = error.what();
      faults.emplace(key, Refusal(Status::kBadInput, message.substr(message.starts_with(": ") ? 2 : 0), key));
    } catch (const Refusal& refusal) {
      faults.emplace(key, refusal);
    }
  }
  return faults;
}

recipe::Recipe checked_recipe(const Settings& settings, const Workspace& workspace) {
  if (const auto faults = faults_in(settings, workspace); !faults.empty()) throw Refusal(faults.begin()->second);
  return recipe::read_recipe(std::nullopt, overrides_of(settings));
}

std::string key_at_fault(std::string_view message, const Settings& settings) {
  const std::string_view opening = message.substr(0, message.find_first_of(" :="));
  if (recipe::find_key(opening) != nullptr) return std::string(opening);
  std::string first;
  size_t earliest = std::string_view::npos;
  for (const auto& [key, value] : settings) {
    // The keys at the top are ordinary words too.
    size_t at = key.find('.') == std::string::npos ? std::string_view::npos : message.find(key);
    const bool is_path = std::ranges::count(kPathKeys, key) > 0 && value.find_first_of("/.") != std::string::npos &&
                         !value.starts_with("0.");
    if (is_path) at = std::min(at, message.find(value));
    if (at >= earliest) continue;
    earliest = at;
    first = key;
  }
  return first;
}

Settings without_defaults(const recipe::Recipe& recipe) {
  const recipe::Recipe usual;
  Settings settings;
  for (const recipe::KeyValue& entry : recipe::key_values(recipe)) {
    const Key& key = *recipe::find_key(entry.key);
    const recipe::Setting fallback = key.derive != nullptr ? recipe::Setting(key.derive(recipe)) : key.get(usual);
    if (key.get(recipe) == fallback || key.name == "output") continue;
    const Words texts = texts_in(key.get(recipe));
    const bool looks_like_list =
        key.takes_several && texts.size() == 1 && entry.value.starts_with('[') && !recipe::is_mix_entry(texts[0]);
    settings[key.name] = looks_like_list ? recipe::list_text(texts) : entry.value;
  }
  return settings;
}

Settings for_a_copy(const Settings& resolved) {
  Settings kept = resolved;
  std::erase_if(kept, [](const auto& entry) {
    const Key* key = recipe::find_key(entry.first);
    return key == nullptr || (key->may_change && recipe::default_text(*key) == "auto") ||
           key->name == "fault_tolerance.lighthouse" || key->name == "train.precision";
  });
  return without_defaults(recipe::read_recipe(std::nullopt, overrides_of(kept)));
}

Json describe_schema() {
  Json all = Json::array();
  for (const Key& key : recipe::keys()) {
    if (key.name == "output") continue;
    Words choices = key.type == Type::kBoolean ? Words{"true", "false"} : key.choices;
    if (!key.unset_word.empty()) choices.insert(choices.begin(), key.unset_word);
    Json& entry = all.emplace_back(Json{{"name", key.name},
                                        {"section", key.section()},
                                        {"type", name_of(key.type)},
                                        {"help", key.help},
                                        {"default", recipe::default_text(key)},
                                        {"accepts", recipe::accepted_values(key)},
                                        {"choices", choices}});
    if (const KeyLabel* const label = label_of(key.name)) {
      entry["label"] = label->label;
      entry["manual"] = label->manual;
    }
    const auto* common = std::ranges::find(kCommonKeys, key.name);
    if (common != kCommonKeys.end()) entry["common"] = common - kCommonKeys.begin() + 1;
  }
  return {{"keys", all}};
}

}  // namespace shardtune::studio
