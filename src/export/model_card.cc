#include "export/model_card.h"

#include <ranges>

#include "base/quantity.h"
#include "base/untrusted_json.h"
#include "crypto/sha256.h"
#include "export/peft_config.h"

namespace shardtune::exporting {
namespace {

constexpr int64_t kLargestCard = int64_t{16} << 20;
constexpr std::string_view kHashOpening = "\n<!-- shardtune ";

// The one-line licence keys of a card's front matter, as they stand.
std::string licence_lines(const fs::path& card) {
  if (!fs::is_regular_file(card)) return "";
  const std::string text = read_bounded_file(card, kLargestCard);
  if (!text.starts_with("---")) return "";
  std::string lines;
  for (const auto part : std::views::split(std::string_view(text).substr(0, text.find("\n---")), '\n')) {
    std::string_view line(part.begin(), part.end());
    line = line.substr(0, line.find_last_not_of(" \r") + 1);
    for (const std::string_view key : {"license: ", "license_name: ", "license_link: "}) {
      if (line.starts_with(key) && line.find_first_of(">|") == std::string_view::npos) lines.append(line).append("\n");
    }
  }
  return lines;
}

std::string adapter_rows(const Source& adapter, const ModelPlan& plan) {
  const PeftConfig config(adapter.folder);
  const model::Settings& settings = config.settings();
  const bool varies =
      !settings.section("rank_pattern").json().empty() || !settings.section("alpha_pattern").json().empty();
  return fmt::format(
      "| Adapter | {}{}, rank {}, alpha {:g}{} |\n| Merged into | {}, summed in fp32 and rounded once |\n",
      config.flag("use_dora") ? "DoRA" : "LoRA", config.flag("use_rslora") ? ", rank-stabilised" : "",
      settings.size("r", 8), settings.number("lora_alpha", 8), varies ? ", other for some modules" : "",
      counted(std::ranges::count_if(plan.tensors, &TensorPlan::is_changed), "tensor"));
}

// The metadata, the title and the table's first row.
std::string start_of_card(const Origin& origin, std::string_view library, std::string_view after_name) {
  std::string card = fmt::format("---\nlibrary_name: {}\n", library);
  if (!origin.folder.empty()) card += licence_lines(origin.folder / "README.md");
  if (origin.on_hub) card += fmt::format("base_model: {}\n", origin.name);
  return card + fmt::format("tags:\n- shardtune\n---\n\n# {}{}\n\n| | |\n| --- | --- |\n| Base model | {} |\n",
                            short_name(origin.name), after_name, origin.on_hub ? origin.name : short_name(origin.name));
}

std::string with_its_hash(std::string_view card) {
  crypto::Sha256 hash;
  hash.add(card);
  return fmt::format("{}{}{} -->\n", card, kHashOpening, hash.finish().substr(0, 12));
}

}  // namespace

std::string short_name(const std::string& name) {
  const fs::path folder = (fs::current_path() / name / "").lexically_normal().parent_path();
  // A snapshot in the Hub's cache is models--OWNER--NAME/snapshots/COMMIT.
  const std::string repo = folder.parent_path().parent_path().filename();
  return repo.starts_with("models--") ? repo.substr(repo.rfind("--") + 2) : folder.filename().string();
}

std::string model_card(const ModelInputs& inputs, const ModelPlan& plan) {
  const Source& base = inputs.base;
  const Origin origin = inputs.origin.value_or(Origin{base.name, base.on_hub, base.folder});
  const bool is_tuned = inputs.adapter || inputs.origin;
  int64_t parameters = 0;
  for (const TensorPlan& tensor : plan.tensors) parameters += tensor.info.elements();

  std::string card = start_of_card(origin, "transformers", is_tuned ? ", fine-tuned" : "");
  if (inputs.adapter) card += adapter_rows(*inputs.adapter, plan);
  for (const auto& [what, value] : inputs.facts) card += fmt::format("| {} | {} |\n", what, value);
  card += fmt::format("| Weights | {} in {} |\n\nWritten by shardtune. The base model's licence applies.\n",
                      counted(parameters, "parameter"), ops::name_of(plan.type));
  if (plan.files.contains("tokenizer_config.json") &&
      plan.files.at("config.json").find("CausalLM") != std::string::npos) {
    card += fmt::format(R"(
```python
from transformers import pipeline

generate = pipeline("text-generation", model="PATH_OR_HUB_ID")
print(generate({}))
```
)",
                        chat_template_in(plan.files) ? R"([{"role": "user", "content": "Hello"}])" : R"("Hello")");
  }
  return card + inputs.evaluation;
}

std::string brief_card(const Origin& origin, bool is_adapter, const std::string& evaluation) {
  return with_its_hash(
      start_of_card(origin, is_adapter ? "peft" : "transformers", is_adapter ? ", an adapter" : ", fine-tuned") +
      "\nWritten by shardtune. The base model's licence applies.\n" + evaluation);
}

bool is_untouched_card(std::string_view text) {
  return text == with_its_hash(text.substr(0, text.rfind(kHashOpening)));
}

}  // namespace shardtune::exporting
