#include <sstream>

#include "plan/memory_advice.h"
#include "plan/plan_report.h"
#include "plan/planner.h"
#include "support/support.h"

namespace shardtune::planning {
namespace {

using ::testing::ElementsAre;

// A host with its own copies of a model and of some rows.
class Host {
 public:
  Host() {
    for (const char* name : {"chat", "rows.jsonl"})
      fs::copy(testing::source_folder() / "tests/fixtures/runs-0.1" / name, folder_.path() / name);
  }

  recipe::Recipe request(std::vector<std::string> words) const {
    words.push_back("model=" + (folder_.path() / "chat").string());
    words.push_back("data.train=" + (folder_.path() / "rows.jsonl").string());
    return recipe::read_recipe(std::nullopt, words);
  }

 private:
  testing::ScratchFolder folder_;
};

Plan plan_for(const recipe::Recipe& request) {
  const testing::ScratchFolder scratch;
  setenv("XDG_CACHE_HOME", scratch.path().c_str(), 1);
  const InputsAndWeights opened = open_weights(request, TrainingInputs::read(request, /*threads=*/1));
  const Workload workload(opened.inputs, /*ranks=*/2);
  const Forecast forecast = choose_layout(
      request, {opened.inputs.training, opened.files.architecture, workload, {.ranks = 2}, scratch.path()});
  EXPECT_EQ(forecast.obstacle, "");
  return forecast.plan;
}

std::vector<std::string> keys_that_differ(const recipe::Recipe& first, const recipe::Recipe& second) {
  const std::vector<recipe::KeyValue> others = recipe::key_values(second);
  std::vector<std::string> keys;
  for (size_t i = 0; const recipe::KeyValue& entry : recipe::key_values(first)) {
    if (entry.value != others[i++].value) keys.push_back(entry.key);
  }
  return keys;
}

TEST(Plan, NamesWhatWouldFitAfterRunningOutOfDeviceMemory) {
  const testing::ScratchFolder folder;
  folder.write("config.json", R"({"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192,
      "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256})");
  std::vector<std::string> words = {"model=" + folder.path().string(), "device=cuda", "data.max_length=2048",
                                    "parallel.memory_limit=80GiB"};
  const auto forecast_for = [&] { return predict(recipe::read_recipe(std::nullopt, words), 1, 1, folder.path()); };
  const Forecast first = forecast_for();
  const model::Architecture model = ModelSettings(as_recipe(first.plan)).describe();
  const Job job{first.plan, model, *first.workload, first.machine};
  const int64_t planned = first.footprint.peak_device_bytes();

  // The plan was too low, or another process has taken some of the GPU.
  for (const int64_t available : {2 * planned, planned / 2}) {
    const std::string advice = what_would_fit(first.plan, job, available);
    const size_t start = advice.find("parallel.memory_limit=");
    ASSERT_NE(start, std::string::npos) << advice;
    std::istringstream settings(advice.substr(start, advice.find(", or", start) - start));
    words.resize(3);
    for (std::string setting; settings >> setting;) words.push_back(setting);
    const Forecast advised = forecast_for();
    EXPECT_TRUE(advised.fits()) << advice;
    EXPECT_LT(advised.footprint.peak_device_bytes(), std::min(available, planned * 85 / 100)) << advice;
  }
}

TEST(Plan, ArrivesWholeAtARankWithOtherPaths) {
  const std::vector<std::vector<std::string>> runs = {
      {"data.validation=0.1", "optimizer.warmup_epochs=0.5", "train.eval_epochs=0.5"},
      {"lora.rank=2", "train.steps=7", "data.system_prompt=Say \"no\", or: yes", "parallel.bucket_size=1001B"},
      {"objective.name=regression", "data.label=price", "data.prompt=prompt"}};
  for (const std::vector<std::string>& words : runs) {
    const Host first;
    const Host second;
    const Plan sent = plan_for(first.request(words));
    const Plan received = plan_for(request_from(to_message(sent), second.request(words)));
    EXPECT_THAT(keys_that_differ(as_recipe(sent), as_recipe(received)),
                ElementsAre("model", "data.train", "fault_tolerance.shadow"));
    EXPECT_EQ(received.shadow, sent.shadow);
    EXPECT_EQ(received.length.steps, sent.length.steps);
    EXPECT_EQ(received.tuning.head_scale, sent.tuning.head_scale);
    EXPECT_EQ(received.engine.decoder.pass_tokens, sent.engine.decoder.pass_tokens);
    EXPECT_EQ(received.engine.decoder.kept_ids, sent.engine.decoder.kept_ids);
  }
}

TEST(Plan, LeavesAnotherRankOnlyItsFolderForOffload) {
  const Host host;
  const Plan sent = plan_for(host.request({"parallel.memory_limit=3GiB", "train.recompute=true", "train.batch=5"}));
  const Plan received = plan_for(request_from(to_message(sent), host.request({"parallel.offload_dir=elsewhere"})));
  EXPECT_THAT(keys_that_differ(as_recipe(sent), as_recipe(received)),
              ElementsAre("parallel.offload_dir", "fault_tolerance.shadow"));
  // Rank 0 has decided that for all.
  EXPECT_EQ(received.fault_tolerance.shadow, false);
}

// A key that the plan dropped would be missing from recipe.yaml, and a resumed run could change it unnoticed.
TEST(Plan, KeepsEveryKeyOfARequest) {
  const std::vector<std::string> words = {"model=m",
                                          "revision=r",
                                          "output=o",
                                          "seed=3",
                                          "device=cuda",
                                          "train.epochs=2",
                                          "train.steps=9",
                                          "train.batch=5",
                                          "train.micro_batch_tokens=77",
                                          "train.micro_batches_per_pass=3",
                                          "train.precision=bf16",
                                          "train.kernels=tuned",
                                          "train.recompute=true",
                                          "train.recomputed_layers=2",
                                          "train.from_scratch=true",
                                          "train.eval_every=4",
                                          "train.eval_epochs=0.5",
                                          "train.save_dtype=fp16",
                                          "parallel.sharding=optim",
                                          "parallel.replicas=2",
                                          "parallel.offload=disk",
                                          "parallel.offload_activations=cpu",
                                          "parallel.offload_dir=d",
                                          "parallel.memory_limit=1GiB",
                                          "parallel.bucket_size=1001B",
                                          "parallel.average_in_collective=true",
                                          "parallel.reduce_dtype=bf16",
                                          "parallel.gather_dtype=fp8",
                                          "parallel.reshard_after_forward=false",
                                          "parallel.overlap=false",
                                          "parallel.fuse_grad_accumulation=false",
                                          "parallel.keep_whole=[norm]",
                                          "parallel.hold_weights=true",
                                          "data.shuffle=false",
                                          "objective.gamma=1",
                                          "train.neftune=5",
                                          "train.share_prefixes=true",
                                          "train.exact=true",
                                          "train.clip=2",
                                          "lora.rank=4",
                                          "eval.batch=3",
                                          "checkpoint.keep=5",
                                          "fault_tolerance.min_replicas=2"};
  const recipe::Recipe request = recipe::read_recipe(std::nullopt, words);
  for (const recipe::KeyValue& entry : recipe::key_values(request)) {
    // The plan has these two sections member by member, so a new key of theirs belongs in the list.
    const bool is_of_tuning = entry.key == "train.freeze";
    if (is_of_tuning || !(entry.key.starts_with("train.") || entry.key.starts_with("parallel."))) continue;
    EXPECT_THAT(words, ::testing::Contains(::testing::StartsWith(entry.key + "=")));
  }
  Training training =
      Training::of(request, {request.data, request.objective, request.tuning},
                   {recipe::Device::kCuda, recipe::KernelChoice::kTuned, recipe::Precision::kBf16, /*exact=*/true},
                   {5, 2, 9, /*is_given_in_steps=*/true, 4, 0.5});
  training.save_type = ops::DType::kF16;
  const Plan plan{training, Layout::of(request.train, request.parallel)};
  EXPECT_EQ(recipe::to_yaml(as_recipe(plan)), recipe::to_yaml(request));
}

}  // namespace
}  // namespace shardtune::planning
