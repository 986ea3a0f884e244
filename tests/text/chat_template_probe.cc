// Renders chat templates for the Python tests. Standard input is a JSON object of "templates" (each a "source" or a
// "folder", with "special_tokens") and "chats" (each "messages", "add_generation_prompt" and "variables").
// The output has, for each template, the "text" or the "error" of each chat.
#include <cstdio>

#include "base/error.h"
#include "base/json.h"
#include "text/chat_template.h"

namespace shardtune::text {
namespace {

ChatTemplate load(const Json& spec) {
  const auto special_tokens = spec.at("special_tokens").get<std::map<std::string, std::string>>();
  if (spec.contains("source")) return {spec.at("source").get<std::string>(), "template", special_tokens};
  const std::optional<ChatTemplate> found = ChatTemplate::find(spec.at("folder").get<std::string>(), special_tokens);
  if (!found) throw InputError("no template");
  return *found;
}

Json render_all(const Json& spec, const Json& chats) {
  Json results = Json::array();
  std::optional<ChatTemplate> loaded;
  for (const Json& chat : chats) {
    try {
      if (!loaded) loaded = load(spec);
      const bool prompt = chat.at("add_generation_prompt").get<bool>();
      results.push_back({{"text", loaded->render(chat.at("messages"), prompt, chat.at("variables"))}});
    } catch (const InputError& error) {
      results.push_back({{"error", error.what()}});
    }
  }
  return results;
}

}  // namespace
}  // namespace shardtune::text

int main() try {
  using shardtune::Json;
  const Json request = Json::parse(shardtune::read_file("/dev/stdin"));
  Json results = Json::array();
  for (const Json& spec : request.at("templates")) {
    results.push_back(shardtune::text::render_all(spec, request.at("chats")));
  }
  std::puts(results.dump(-1, ' ', true).c_str());
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
