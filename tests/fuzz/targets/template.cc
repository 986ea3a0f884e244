// The input is a chat template.
#include <ranges>

#include "base/error.h"
#include "base/json.h"
#include "fuzz/target.h"
#include "text/chat_template.h"

namespace shardtune::fuzz {

std::vector<std::string> seeds() {
  std::vector<std::string> templates;
  const std::string snippets = read_file(fs::path(SHARDTUNE_SOURCE_DIR) / "tests/text/jinja_snippets.txt");
  for (const auto line : std::views::split(snippets, '\n')) {
    const std::string_view text(line.begin(), line.end());
    if (text.starts_with("= ")) {
      for (const auto expression : std::views::split(text.substr(2), std::string_view(" ; ")))
        templates.push_back(fmt::format("{{{{ {} }}}}", std::string_view(expression.begin(), expression.end())));
    } else if (!text.empty() && !text.starts_with('#')) {
      templates.emplace_back(text);
    }
  }
  return templates;
}

void check(std::string_view input) {
  static const Json messages =
      Json::parse(R"([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": " Good day\n"}])");
  static const Json variables = Json::parse(R"({
      "s": "héllo wörld😀", "odd": "\u3000 a\u0000\r\n", "xs": [3, 1, 2], "nested": [[1, 2], [3]],
      "d": {"b": [1, {}], "a": 1.5}, "schema": {"type": "array", "items": {"enum": ["a", []]}},
      "people": [{"name": "bo", "age": 30, "pet": {"kind": "cat"}}, {"name": "Al", "age": 4}]})");
  const text::ChatTemplate compiled(std::string(input), "template", {{"eos_token", "</s>"}});
  const std::string text = compiled.render(messages, true, variables);
  if (input.find("strftime_now") == std::string_view::npos)
    expect(compiled.render(messages, true, variables) == text, "a render that leaves nothing behind");
}

}  // namespace shardtune::fuzz
