// The input is a recipe file, or else an override.
#include "recipe/recipe.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "fuzz/target.h"
#include "recipe/foreign/built_in.h"
#include "recipe/foreign/import.h"
#include "recipe/list_text.h"

namespace shardtune::fuzz {

namespace {

// Other tools' real recipes, where they lie beside the checkout. They bring the words for all their keys.
std::set<std::string> shared_recipes() {
  std::set<std::string> texts;
  std::error_code absent;
  for (const auto& file : fs::directory_iterator(SHARDTUNE_SOURCE_DIR "/../shared/data/recipes", absent)) {
    if (file.path().extension() == ".yaml") texts.insert(read_file(file.path()));
  }
  return texts;
}

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> inputs = {
      "model: 'a: b'\ndata: {train: \"x\\ty.csv\", max_length: &n 512}\ntrain:\n  steps: *n\n  <<: {batch: 4}\n",
      "---\nlora:\n  rank: 8\n  targets:\n    - q_proj\n    - v_proj\noptimizer.lr: 1e-4 # rate\noutput: |\n  runs/é\n",
      R"(data.prompt=["a, ""b""", 'c,d' , e"f])",
      "parallel: {memory_limit: 1.5GiB, keep_whole: [norm, 4096]}\n",
      "fault_tolerance: {lighthouse: 'host:1', timeout: 2s}\n",
      "problem_type: text_dpo_modeling\ntraining: {lora_r: 8, lora_target_modules: a}\nenvironment: {gpus: [0]}\n",
      "ddp: {use_custom_fsdp: true}\ndeepspeed: {zero_optimization: {stage: 2, offload_param: {device: cpu}}}\n",
      recipe::foreign::built_in_config("llama3_2/1B_lora").value_or("") + "a: ${optimizer}\nb: x${oc.env:B,${a.lr}}\n"};
  std::ranges::copy(shared_recipes(), std::back_inserter(inputs));
  for (const recipe::KeyValue& entry : recipe::key_values({})) {
    inputs.push_back(fmt::format("{}={}", entry.key, entry.value));
    inputs.push_back(fmt::format("{}: {}\n", entry.key, entry.value));
  }
  return inputs;
}

void check(std::string_view input) {
  const bool is_file = input.find('\n') != std::string_view::npos;
  // No command line can hold a NUL.
  const std::vector overrides(is_file ? 0 : 1, std::string(input.substr(0, input.find('\0'))));
  const recipe::Recipe read =
      recipe::foreign::import_recipe({is_file ? file_with("recipe.yaml", input).string() : "", overrides}).recipe;
  const std::string written = recipe::to_yaml(read);
  try {
    const recipe::Recipe again = recipe::read_recipe(file_with("written.yaml", written), {});
    expect(std::ranges::equal(recipe::key_values(again), recipe::key_values(read), {}, &recipe::KeyValue::value,
                              &recipe::KeyValue::value),
           "a written recipe to read back the same");
    for (const std::vector<std::string>& texts : {read.data.train, read.data.prompt}) {
      const std::string list = recipe::list_text(texts);
      expect(recipe::split_list(list.substr(1, list.size() - 2), /*heeds_quotes=*/true) == texts,
             "a list to read back the same from an override");
    }
  } catch (const InputError& error) {
    throw std::logic_error(error.what());
  }
}

}  // namespace shardtune::fuzz
