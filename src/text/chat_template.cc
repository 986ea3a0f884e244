#include "text/chat_template.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "base/json.h"
#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/parser.h"
#include "text/jinja/renderer.h"

namespace shardtune::text {
namespace {

struct Source {
  std::string text;
  std::string origin;
};

using NamedSources = std::map<std::string, Source>;

NamedSources sources_in_files(const fs::path& folder) {
  NamedSources sources;
  std::error_code absent;
  if (const fs::path file = folder / "chat_template.jinja"; fs::exists(file, absent)) {
    sources["default"] = {read_file(file), file.string()};
  }
  for (const auto& entry : fs::directory_iterator(folder / "additional_chat_templates", absent)) {
    const fs::path& file = entry.path();
    if (file.extension() == ".jinja") sources[file.stem().string()] = {read_file(file), file.string()};
  }
  return sources;
}

NamedSources sources_in_config(const fs::path& file) {
  if (std::error_code absent; !fs::exists(file, absent)) return {};
  const Json templates = read_json_object(file).value("chat_template", Json());
  if (templates.is_null()) return {};
  if (templates.is_string()) return {{"default", {templates.get<std::string>(), file.string() + " (chat_template)"}}};
  NamedSources sources;
  try {
    for (const auto& [key, entry] : templates.items()) {
      const std::string name = templates.is_object() ? key : entry.at("name").get<std::string>();
      sources[name] = {(templates.is_object() ? entry : entry.at("template")).get<std::string>(),
                       fmt::format("{} (chat_template {})", file.string(), name)};
    }
  } catch (const Json::exception&) {
    throw InputError(
        "{}: chat_template must be a string, or a list of objects with a name and a template; repair the file, or "
        "set data.template to a .jinja file",
        file.string());
  }
  return sources;
}

// The result borrows the strings of `json`.
jinja::Value to_value(const Json& json, int depth) {
  if (json.is_string()) return jinja::Text::borrow(json.get_ref<const std::string&>());
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX)
    jinja::fail("the integer ", json.dump(), " is too large");
  if (json.is_number()) return json.get<int64_t>();
  if (!json.is_structured()) return nullptr;
  if (++depth > jinja::kMaxNesting) jinja::fail("lists and objects nest too deeply");
  jinja::Items items;
  jinja::Entries entries;
  for (auto element = json.begin(); element != json.end(); ++element) {
    if (json.is_array()) {
      items.push_back(to_value(*element, depth));
    } else {
      entries.emplace_back(jinja::Text::borrow(element.key()), to_value(*element, depth));
    }
  }
  return json.is_array() ? jinja::Value(std::move(items)) : jinja::Value(std::move(entries));
}

// As transformers hands a message on: without its null keys, and with reasoning of any name under both of the names
// that templates read.
jinja::Value message_value(const Json& message) {
  if (!message.is_object()) return to_value(message, 1);
  const auto filled = [&](const char* key) { return message.contains(key) && !message.at(key).is_null(); };
  const auto* const reasoning = std::ranges::find_if(kReasoningKeys, filled);
  jinja::Entries entries;
  const auto set = [&](std::string_view key, const Json& value) {
    jinja::set_entry(entries, jinja::Text::borrow(key), to_value(value, 2));
  };
  if (reasoning != kReasoningKeys.end()) set("thinking", message.at(*reasoning));
  for (const auto& [key, value] : message.get_ref<const Json::object_t&>()) {
    if (!value.is_null()) set(key, value);
  }
  if (reasoning != kReasoningKeys.end()) set("reasoning_content", message.at(*reasoning));
  return jinja::Value(std::move(entries));
}

jinja::Value messages_value(const Json& messages) {
  if (!messages.is_array()) return to_value(messages, 0);
  jinja::Items items;
  for (const Json& message : messages) items.push_back(message_value(message));
  return jinja::Value(std::move(items));
}

[[noreturn]] void report(const std::string& origin, const jinja::Error& error) {
  if (error.line() == 0) throw InputError("{} cannot be given this conversation: {}", origin, error.what());
  throw InputError("{}, line {}: {}", origin, error.line(), error.what());
}

jinja::Block compile(const Source& source) {
  try {
    return jinja::parse(source.text);
  } catch (const jinja::Error& error) {
    report(source.origin, error);
  }
}

}  // namespace

// No row has such a value, and `to_value` knows no other for it.
Json explicit_none() { return Json::binary({}); }

struct ChatTemplate::Compiled {
  Source source;
  jinja::Block root;
  std::map<std::string, std::string> special_tokens;
};

struct ChatTemplate::ToolUse {
  Source source;
  // Compiled when first needed, so that a fault in it does not stop those who pass no tools.
  std::mutex mutex;
  std::unique_ptr<const Compiled> compiled;
};

ChatTemplate::ChatTemplate(std::string source, std::string origin,
                           const std::map<std::string, std::string>& special_tokens) {
  Source named{std::move(source), std::move(origin)};
  jinja::Block root = compile(named);
  compiled_ = std::make_shared<const Compiled>(std::move(named), std::move(root), special_tokens);
}

std::optional<ChatTemplate> ChatTemplate::find(const fs::path& folder,
                                               const std::map<std::string, std::string>& special_tokens) {
  NamedSources sources = sources_in_files(folder);
  for (const char* config : kTemplateConfigs) {
    if (sources.empty()) sources = sources_in_config(folder / config);
  }
  if (sources.empty()) return std::nullopt;
  if (!sources.contains("default")) {
    std::string names;
    for (const auto& [name, source] : sources) names += (names.empty() ? "" : ", ") + name;
    throw InputError("{} has chat templates named {} but none named default; set data.template to a .jinja file",
                     folder.string(), names);
  }
  ChatTemplate found(sources["default"].text, sources["default"].origin, special_tokens);
  if (sources.contains("tool_use")) found.tool_use_ = std::make_shared<ToolUse>(sources["tool_use"]);
  return found;
}

std::string ChatTemplate::render(const Json& messages, bool add_generation_prompt) const {
  return render(messages, add_generation_prompt, Json());
}

std::string ChatTemplate::render(const Json& messages, bool add_generation_prompt, const Json& variables) const {
  expect(variables.is_object() || variables.is_null(), "a chat template's variables are an object");
  const Compiled& chosen = choose(variables.contains("tools") && !variables["tools"].is_null());
  try {
    jinja::Variables all = {{"tools", nullptr}, {"documents", nullptr}};
    if (moment_) all.emplace_back("strftime_now", jinja::strftime_at(*moment_));
    for (const auto& [name, token] : chosen.special_tokens) all.emplace_back(name, jinja::Text::borrow(token));
    for (auto variable = variables.begin(); variable != variables.end(); ++variable) {
      all.emplace_back(variable.key(), to_value(*variable, 0));
    }
    all.emplace_back("messages", messages_value(messages));
    all.emplace_back("add_generation_prompt", add_generation_prompt);
    return jinja::render(chosen.root, all);
  } catch (const jinja::Error& error) {
    report(chosen.source.origin, error);
  }
}

const ChatTemplate::Compiled& ChatTemplate::choose(bool has_tools) const {
  if (!has_tools || !tool_use_) return *compiled_;
  const std::scoped_lock lock(tool_use_->mutex);
  if (!tool_use_->compiled) {
    tool_use_->compiled =
        std::make_unique<const Compiled>(tool_use_->source, compile(tool_use_->source), compiled_->special_tokens);
  }
  return *tool_use_->compiled;
}

std::string ChatTemplate::fix_date(const std::string& date) {
  const auto asks = [](const Source& source) { return source.text.find("strftime_now") != std::string::npos; };
  if (!asks(compiled_->source) && !(tool_use_ && asks(tool_use_->source))) return "";
  std::string day = date.empty() ? fmt::format("{:%F}", jinja::local_time()) : date;
  std::tm moment{};
  // timegm finds the weekday, and moves a day that does not exist into the next month.
  if (strptime(day.c_str(), "%F", &moment) == nullptr || timegm(&moment) == -1 || fmt::format("{:%F}", moment) != day)
    throw InputError("data.date is {}, but must be a day, written as in 2025-05-01", date);
  moment_ = moment;
  return day;
}

ChatTemplate ChatTemplate::with_source(std::string source) const {
  ChatTemplate other = *this;
  other.compiled_ = ChatTemplate(std::move(source), origin(), compiled_->special_tokens).compiled_;
  return other;
}

const std::string& ChatTemplate::source() const { return compiled_->source.text; }

const std::string& ChatTemplate::origin() const { return compiled_->source.origin; }

}  // namespace shardtune::text
