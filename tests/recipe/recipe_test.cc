#include "recipe/recipe.h"

#include <set>

#include "recipe/schema.h"
#include "recipe/write.h"
#include "support/support.h"

namespace shardtune::recipe {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::input_error_of;
using Texts = std::vector<std::string>;
using Cases = std::vector<std::pair<std::string, std::string>>;

Recipe from_overrides(const Texts& overrides) { return read_recipe(std::nullopt, overrides); }

Recipe from_yaml(std::string_view yaml, const Texts& overrides = {}) {
  const testing::ScratchFolder folder;
  return read_recipe(folder.write("r.yaml", yaml), overrides);
}

void expect_override_errors(const Cases& cases) {
  for (const auto& one : cases) {
    EXPECT_THAT(input_error_of([&] { from_overrides({one.first}); }),
                AllOf(HasSubstr("override '" + one.first + "': "), HasSubstr(one.second)));
  }
}

void expect_yaml_errors(const Cases& cases) {
  for (const auto& one : cases) {
    EXPECT_THAT(input_error_of([&] { from_yaml(one.first); }), HasSubstr("r.yaml" + one.second)) << one.first;
  }
}

std::string warnings_of(std::string_view yaml, const Texts& overrides) {
  ::testing::internal::CaptureStderr();
  from_yaml(yaml, overrides);
  return ::testing::internal::GetCapturedStderr();
}

TEST(Recipe, EveryKeyReachesItsMemberAndSurvivesWriting) {
  const Recipe given = from_yaml(R"(
model: org/name
revision: v1
output: out
seed: 9223372036854775807
data: {train: a.csv, validation: b.csv, format: prompt_answer, prompt: Q, answer: A, template: none,
       max_length: 64, shuffle: false}
train: {epochs: 2, steps: 3, batch: 4, micro_batch_tokens: 5, precision: bf16, kernels: portable, clip: 0.5,
        eval_every: 0, save_dtype: fp16}
optimizer: {lr: 0.1, betas: [0.2, 0.3], eps: 0.4, weight_decay: 0.6, schedule: linear, warmup_steps: 7}
lora:
  rank: 8
  alpha: 9
  targets:
    - q_proj
    - v_proj
  init: adapter
)");
  const Recipe r = from_yaml(to_yaml(given));
  EXPECT_EQ(std::tie(r.model, r.revision, r.output, r.seed), std::tuple("org/name", "v1", "out", uint64_t{INT64_MAX}));
  const data::DataOptions& d = r.data;
  EXPECT_EQ(
      std::tie(d.train, d.validation, d.format, d.prompt, d.answer, d.chat_template, d.max_length, d.shuffle),
      std::tuple(Texts{"a.csv"}, Texts{"b.csv"}, data::Format::kPromptAnswer, Texts{"Q"}, "A", "none", 64, false));
  const TrainOptions& t = r.train;
  EXPECT_EQ(
      std::tie(t.epochs, t.steps, t.batch, t.micro_batch_tokens, t.precision, t.kernels, t.eval_every, t.save_dtype),
      std::tuple(2, 3, 4, 5, Precision::kBf16, KernelChoice::kPortable, 0, SaveType::kFp16));
  const optim::OptimizerOptions& o = r.optimizer;
  EXPECT_EQ(std::tie(o.lr, o.beta1, o.beta2, o.eps, o.clip, o.weight_decay, o.schedule, o.warmup_steps),
            std::tuple(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, optim::Schedule::kLinear, 7));
  EXPECT_EQ(std::tie(r.lora.rank, r.lora.alpha, r.lora.targets, r.lora.init),
            std::tuple(8, 9.0, Texts{"q_proj", "v_proj"}, "adapter"));
}

TEST(Recipe, TheTableIsConsistent) {
  const std::string defaults = to_yaml(from_overrides({}));
  EXPECT_EQ(to_yaml(from_yaml(defaults)), defaults);
  std::set<std::string> names;
  for (const Key& key : keys()) {
    EXPECT_TRUE(names.insert(key.name).second) << key.name;
    EXPECT_THAT(keys_help(), HasSubstr("\n  " + key.name));
    EXPECT_THAT(keys_reference(), HasSubstr("\n| `" + key.name + "` |"));
    for (const std::string& choice : key.choices) EXPECT_NO_THROW(from_overrides({key.name + "=" + choice}));
    if (default_text(key).empty()) continue;
    EXPECT_EQ(to_yaml(from_overrides({key.name + "=" + default_text(key)})), defaults) << key.name;
  }
}

TEST(Recipe, ResolvesAlphaAfterAllKeysAndLeavesTheRateToTheRun) {
  EXPECT_EQ(from_overrides({"optimizer.lr=0", "lora.rank=4"}).optimizer.lr, 0);
  const Recipe recipe = from_yaml("optimizer: {lr: 1}\nlora: {alpha: auto}", {"optimizer.lr=auto", "lora.rank=4"});
  EXPECT_EQ(recipe.optimizer.lr, std::nullopt);
  EXPECT_EQ(recipe.lora.alpha, 8);
  expect_yaml_errors({{"lora:\n  rank: 4\n  alpha: 0", ", line 3: lora.alpha is 0"}});
}

TEST(Recipe, TheStartStandsUnlessOverridden) {
  const Recipe start =
      from_overrides({"model=m", "optimizer.lr=0", "lora.rank=4", "lora.alpha=3", "data.validation=.5"});
  EXPECT_EQ(to_yaml(read_recipe(std::nullopt, {}, start)), to_yaml(start));
  const Recipe changed = read_recipe(std::nullopt, Texts{"data.validation=v.csv", "lora.alpha=auto"}, start);
  EXPECT_EQ(std::tie(changed.model, changed.data.validation, changed.data.validation_fraction, changed.lora.alpha),
            std::tuple("m", Texts{"v.csv"}, 0.0, 8.0));
}

TEST(Recipe, TheLastOverrideWins) {
  const Recipe recipe =
      from_yaml("seed: 1\noutput: a\ntrain.steps: 4", {"seed=2", "seed=3", "output=auto", "train.steps=none"});
  EXPECT_EQ(std::tie(recipe.seed, recipe.output, recipe.train.steps), std::tuple(3U, std::nullopt, std::nullopt));
}

TEST(Recipe, WarnsOfKeysThatOthersMakeIdle) {
  EXPECT_THAT(warnings_of("lora: {rank: 4, alpha: 8}", {"lora.rank=0"}), HasSubstr("no effect while lora.rank is 0"));
  EXPECT_THAT(warnings_of("train: {steps: 4}", {"train.epochs=2"}), HasSubstr("add train.steps=none"));
  EXPECT_EQ(warnings_of(to_yaml(from_overrides({"train.steps=4"})), {}), "");
}

TEST(Recipe, ExponentNumbers) {
  for (const std::string text : {"1e-5", "1E-5", "1.0e-5", "0.00001", "+.1e-4"}) {
    EXPECT_EQ(from_overrides({"optimizer.lr=" + text}).optimizer.lr, 1e-5);
    EXPECT_EQ(from_yaml("optimizer:\n  lr: " + text).optimizer.lr, 1e-5);
  }
  for (const std::string text : {"1e-5x", ".nan", "-1e-5", "nan", "inf", ".inf", "1e999", "0x10", "1,5", "1e"}) {
    const std::string complaint = "optimizer.lr is '" + text + "', but must be auto or a number (at least 0)";
    expect_override_errors({{"optimizer.lr=" + text, complaint}});
    expect_yaml_errors({{"optimizer:\n  lr: " + text, ", line 2: " + complaint}});
  }
}

TEST(Recipe, ReadsEachSpellingOfAValue) {
  EXPECT_EQ(from_overrides({"train.steps=1e3"}).train.steps, 1000);
  EXPECT_EQ(from_yaml("train: {batch: '8'}").train.batch, 8);
  EXPECT_EQ(from_overrides({"train.precision=FP32"}).train.precision, Precision::kFp32);
  for (const std::string no : {"false", "False", "FALSE", "no"}) {
    EXPECT_FALSE(from_overrides({"data.shuffle=" + no, "lora.dora=" + no, "lora.dropout=0.0"}).data.shuffle);
    EXPECT_TRUE(from_yaml("data.shuffle: " + no, {"data.shuffle=True"}).data.shuffle);
  }
  for (const std::string list : {"[a,b.c]", "[ a, b.c ]", "['a', \"b.c\"]"}) {
    EXPECT_THAT(from_overrides({"lora.rank=1", "lora.targets=" + list}).lora.targets, ElementsAre("a", "b.c"));
  }
  EXPECT_THAT(from_yaml("lora: {rank: 1, targets: a}").lora.targets, ElementsAre("a"));
  EXPECT_THAT(from_yaml("lora: {targets: a}", {"lora.targets=[all-linear]"}).lora.targets, ElementsAre());
  EXPECT_EQ(from_overrides({"data.validation=1e-1"}).data.validation_fraction, 0.1);
  EXPECT_EQ(from_overrides({"data.validation=0.1.csv"}).data.validation, Texts{"0.1.csv"});
}

TEST(Recipe, SourcesAndPromptColumnsMayBeLists) {
  const Recipe recipe = from_overrides({"data.train=[my a.csv, b/*.csv]", "data.validation=[0.5]", "data.prompt=[x]"});
  EXPECT_EQ(from_yaml(to_yaml(recipe)).data.train, (Texts{"my a.csv", "b/*.csv"}));
  EXPECT_EQ(recipe.data.validation, Texts{"0.5"});
  EXPECT_THAT(to_yaml(recipe), HasSubstr("  prompt: x\n"));
}

TEST(Recipe, QuotesKeepAnItemOfAListWhole) {
  const Recipe recipe = from_overrides({R"(data.prompt=["a, ""b""", 'c,d' , e"f, " g"])"});
  EXPECT_EQ(recipe.data.prompt, (Texts{R"(a, "b")", "c,d", R"(e"f)", " g"}));
  EXPECT_EQ(from_yaml(to_yaml(recipe)).data.prompt, recipe.data.prompt);
}

TEST(Recipe, TextIsLiteral) {
  for (const std::string text : {"a=b", "a: b #c", " a b ", "[a,b]", "{a}", "007", "1e3", "null", "~", "Auto", "*a",
                                 "'a'", "\"\\", "a\nb\t", "é\u0085\u2028", "caf\xE9"}) {
    const Recipe recipe = from_overrides({"data.answer=" + text});
    EXPECT_EQ(recipe.data.answer, text);
    EXPECT_EQ(from_yaml(to_yaml(recipe)).data.answer, text);
  }
  EXPECT_EQ(from_yaml("data: {answer: 007}").data.answer, "007");
}

TEST(Recipe, RefusesBadValues) {
  expect_override_errors({
      {"train.batch=2.5", "train.batch is '2.5', but must be auto or a whole number (at least 1)"},
      {"train.batch=0", "at least 1"},
      {"checkpoint.keep=auto", "a whole number"},
      {"train.batch=1e30", "too large; the limit is 2147483647"},
      {"seed=9223372036854775808", "too large"},
      {"seed=-1", "at least 0"},
      {"optimizer.eps=0", "above 0"},
      {"data.shuffle=maybe", "true or false"},
      {"data.validation=1", "must be none, a file, or a fraction (above 0 and below 1)"},
      {"data.validation=0", "above 0"},
      {"optimizer.schedule=cos", "must be constant, linear or cosine"},
      {"optimizer.betas=[0.9]", "two numbers"},
      {"optimizer.betas=[0.9,1]", "below 1"},
      {"lora.targets=q_proj,v_proj", "several as [a,b]"},
      {"lora.targets=[q_proj,", "several as [a,b]"},
      {"lora.targets=[]", "is '[]'"},
      {"lora.targets=[a,,b]", "is '[a,,b]'"},
      {"model=", "model has no value"},
      {"seed", "expected key=value"},
      {"=1", "expected key=value"},
      {"lora=16", "lora is a section and takes no value itself; set one of its keys: lora.rank"},
      {"train=a.csv", "set data.train, or one of its keys"},
  });
}

TEST(Recipe, ReadsSizesAsPeopleWriteThem) {
  for (const auto& [text, bytes] : std::vector<std::pair<std::string, int64_t>>{
           {"6GiB", int64_t{6} << 30}, {"1.5 gb", 1'500'000'000}, {"512M", 512 << 20}, {"1e3", 1000}, {"77B", 77}}) {
    const Recipe recipe = read_recipe(std::nullopt, std::vector{"parallel.memory_limit=" + text});
    EXPECT_EQ(recipe.parallel.memory_limit, bytes) << text;
    const testing::ScratchFolder folder;
    EXPECT_EQ(read_recipe(folder.write("recipe.yaml", to_yaml(recipe)), {}).parallel.memory_limit, bytes) << text;
  }
  EXPECT_EQ(read_recipe(std::nullopt, std::vector<std::string>{"parallel.bucket_size=1000"}).parallel.bucket_size,
            4000);
  for (const std::string text : {"lots", "0", "-1GiB", "6GiBs", "GiB", "6PB"}) {
    expect_override_errors({{"parallel.memory_limit=" + text, "a size such as 6GiB"}});
  }
}

TEST(Recipe, ReadsAndWritesTimesAndAddresses) {
  const Cases times = {{"250ms", "250ms"}, {"1.5 S", "1500ms"}, {"90", "90s"}, {"10m", "10min"}, {"2h", "120min"}};
  for (const auto& [given, written] : times) {
    const Recipe recipe = read_recipe(std::nullopt, std::vector{"fault_tolerance.timeout=" + given});
    EXPECT_THAT(to_yaml(recipe), ::testing::HasSubstr("  timeout: " + written + "\n"));
  }
  for (const std::string text : {"soon", "0", "-5s", "99ms", "10d", "s", "1e9h"}) {
    expect_override_errors({{"fault_tolerance.give_up=" + text, "a time such as 10s"}});
  }
  for (const std::string text : {"http://alpha:29510/", "10.0.0.1:1", "http://[::1]:80"}) {
    EXPECT_EQ(read_recipe(std::nullopt, std::vector{"fault_tolerance.lighthouse=" + text}).fault_tolerance.lighthouse,
              text);
  }
  for (const std::string text : {"alpha", "https://alpha:1", "alpha:0", "alpha:65536", ":80", "::1:80", "a:1/b"}) {
    expect_override_errors({{"fault_tolerance.lighthouse=" + text, "an address such as http://HOST:29510"}});
  }
}

TEST(Recipe, SuggestsTheNearestKey) {
  const Cases meant = {{"modle", "model"},
                       {"lora.rnak", "lora.rank"},
                       {"data.trian", "data.train"},
                       {"Lora.Rank", "lora.rank"},
                       {"lora_rank", "lora.rank"},
                       {"lr", "optimizer.lr"},
                       {"epoch", "train.epochs"},
                       {"train.lr", "optimizer.lr"},
                       {"train.seed", "seed"},
                       {"optimizer.clip", "train.clip"},
                       {"train.batch_size", "train.batch"},
                       {"lora_r", "lora.rank"},
                       {"lora-alpha", "lora.alpha"},
                       {"num_epochs", "train.epochs"},
                       {"warmup", "optimizer.warmup_steps"},
                       {"beta1", "optimizer.betas"},
                       {"eval_steps", "train.eval_every"},
                       {"patience", "eval.patience"},
                       {"model.name", "model"},
                       {"optimizer.learning_rate", "optimizer.lr"}};
  for (const auto& [typed, key] : meant) {
    const std::string complaint = fmt::format("unknown key '{}'; the nearest valid key is {}", typed, key);
    expect_override_errors({{typed + "=1", complaint}});
    expect_yaml_errors({{"# A comment\n" + typed + ": 1", ", line 2: " + complaint}});
  }
  expect_yaml_errors({
      {"lora:\n  alpha: 1\n  rnak: 2", ", line 3: unknown key 'lora.rnak'; the nearest valid key is lora.rank"},
      {"\noptimiser:\n  lr: 1", ", line 2: unknown section 'optimiser'; the nearest valid key is optimizer.lr"},
  });
}

TEST(Recipe, SuggestsNoUnrelatedKey) {
  for (const char* typed :
       {"tokenizer", "packing",     "eos",           "name",  "x",           "foo",       "workers",
        "verbose",   "debug",       "token",         "max",   "push_to_hub", "lora.bias", "lora.task",
        "lora.name", "train.quick", "logging_steps", "a.b.c", ".",           "_"}) {
    expect_override_errors({{std::string(typed) + "=1", "; `shardtune train --help-all` lists the keys"}});
  }
}

TEST(Recipe, ReadsFilesAsPeopleSaveThem) {
  for (const char* yaml : {"", "\n", "# Nothing\n", "---\n", "{}", "lora:\n  # rank: 4\n", "\xEF\xBB\xBF"}) {
    EXPECT_EQ(to_yaml(from_yaml(yaml)), to_yaml(from_overrides({}))) << yaml;
  }
  for (const char* yaml :
       {"\xEF\xBB\xBFmodel: m\r\ntrain:\r\n  batch: 2\r\n", "model: m\rtrain:\r  batch: 2", "model: m\ntrain.batch: 2",
        "model:\tm\t# c\n\t\ntrain:\n\t# c\n  batch: 2", "---\nmodel: m\ntrain: {batch: 2}\n...\n",
        "model: m\ntrain: {batch: 2}\n---\n", R"({"model": "m", "train": {"batch": 2}})",
        "model: m\ntrain:\n  epochs: &n 2\ntrain.batch: *n"}) {
    const Recipe recipe = from_yaml(yaml);
    EXPECT_EQ(std::tie(recipe.model, recipe.train.batch), std::tuple("m", 2)) << yaml;
  }
}

TEST(Recipe, NamesTheLineOfAFaultInTheFile) {
  expect_yaml_errors({
      {"seed: 1\nmodel: m\nseed: 2", ", line 3: seed is already given on line 1"},
      {"train:\n  batch: 1\ntrain:\n  epochs: 2", ", line 3: train is already given on line 1"},
      {"train:\r\n  batch: 1\r\ntrain.batch: 2", ", line 3: train.batch is already given on line 2"},
      {"seed: 1\nlora: 16", ", line 2: lora is a section"},
      {"lora:\n  - rank: 16", ", line 1: lora is a section"},
      {"model:\n  name: m", ", line 1: model has keys or lists inside it"},
      {"data:\n  answer: [a, b]", ", line 2: data.answer is '[a,b]', but must be auto, a path or a name"},
      {"data:\n  template:\n  train: a", ", line 2: data.template has no value; give it auto, none, plain,"},
      {"seed: null", ", line 1: seed has no value"},
      {"lora:\n  targets: ~", ", line 2: lora.targets has no value"},
      {"train:\n\tbatch: 2", ", line 2: this line is indented with a tab"},
      {"seed: 1\nmodel: a: b\n", ", line 2: invalid YAML"},
      {"train:\n  batch: 1\n epochs: 2\n", ", line 3: invalid YAML"},
      {"seed: 1\nmodel: \"m\noutput: o\n", ", line 2: invalid YAML: a quote here or below is never closed"},
      {"seed: 1\noptimizer.betas: [0.9, 0.99\n\n", ", line 2: invalid YAML"},
      {"seed: 1\n---\nseed: 2", ", line 3: invalid YAML: a second document"},
      {"model: !ENV m", ", line 1: invalid YAML: the tag !ENV"},
      {"model: *m", ", line 1: invalid YAML"},
      {"train: &t\n  batch: *t", ", line 2: invalid YAML: an alias stands inside its own anchor"},
      {",prompt,answer\n", ", line 1: invalid YAML"},
      {"prompt,answer\na,b\n", ", line 1: this is not a recipe"},
      {"[a]: 1", ", line 1: a key must be a name"},
      {std::string(5000, '['), ", line 1: a recipe may be nested 32 deep"},
      {std::string("\xFF\xFEs\0", 4), ": a recipe is YAML text in UTF-8"},
  });
  EXPECT_THAT(input_error_of([] { read_recipe("absent.yaml", {}); }), HasSubstr("absent.yaml"));
}

}  // namespace
}  // namespace shardtune::recipe
