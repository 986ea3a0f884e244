#include <numeric>
#include <set>

#include "base/json.h"
#include "plan/plan_report.h"
#include "plan/timing/run_work.h"
#include "plan/timing/speed_cache.h"
#include "support/support.h"

namespace shardtune::timing {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;
using Words = std::vector<std::string>;

constexpr double kLayers = 4;
constexpr double kHidden = 64;
constexpr double kInner = 192;
constexpr double kIds = 512;
constexpr double kAttentionWeights = 4 * kHidden * kHidden;
constexpr double kMlpWeights = 3 * kHidden * kInner;

// A model that has only a config, and eight samples of token ids to a step.
class Timing : public ::testing::Test {
 protected:
  void SetUp() override {
    setenv("XDG_CACHE_HOME", folder_.path().c_str(), 1);
    configure("llama");
    write_samples(/*shared=*/0, /*untrained=*/0, /*trained=*/65);
  }

  void configure(const std::string& type, const std::string& more = "") {
    folder_.write("config.json", fmt::format(R"({{"model_type": "{}", "hidden_size": 64, "intermediate_size": 192,
        "num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 512{}}})",
                                             type, more));
  }

  void write_samples(int shared, int untrained, int trained) {
    std::string lines;
    for (int row = 0; row < 16; ++row) {
      std::vector<int> ids(shared + untrained + trained, 1);
      std::iota(ids.begin() + shared, ids.end(), 2 + row);
      std::vector<int> labels = ids;
      std::fill_n(labels.begin(), shared + untrained, -100);
      lines += Json{{"input_ids", ids}, {"labels", labels}}.dump() + "\n";
    }
    data_ = folder_.path() / fmt::format("rows-{}-{}-{}.jsonl", shared, untrained, trained);
    write_file_atomically(data_, lines);
  }

  planning::Forecast forecast(Words words, int ranks = 1, int hosts = 1) const {
    Words all = {"model=" + folder_.path().string(), "output=" + (folder_.path() / "run").string(), "train.batch=8",
                 "train.precision=fp32", "device=cpu"};
    if (!data_.empty()) all.insert(all.end(), {"data.train=" + data_.string(), "train.epochs=1"});
    all.insert(all.end(), words.begin(), words.end());
    return planning::predict(recipe::read_recipe(std::nullopt, all), ranks, hosts, folder_.path());
  }

  RunWork work(const Words& words = {}, int ranks = 1) const { return *forecast(words, ranks).work; }

  Parts parts(const Words& words = {}, int ranks = 1, Kind only = kKinds) const {
    Speeds speeds = read_speeds(testing::source_folder() / "tests/plan/speeds.json");
    for (size_t kind = 0; kind < kKinds; ++kind) speeds.seconds[kind] *= only == kKinds || kind == only ? 1 : 0;
    return Estimate::of(forecast(words, ranks), [&](const timing::Setup&) { return speeds; }).seconds.value_or(Parts());
  }

  testing::ScratchFolder folder_;
  fs::path data_;
};

TEST_F(Timing, CountsEachWeightOnceForEachMatmulOfEachRow) {
  const double rows = 8 * 64;  // A sample's last token predicts nothing.
  const double layers = kLayers * (kAttentionWeights + kMlpWeights);
  const RunWork full = work({"train.recompute=false"});
  EXPECT_EQ(full.steps, 2);
  EXPECT_EQ(full.passes[kMatmul], 2 * rows * (layers + kIds * kHidden));
  EXPECT_EQ(full.passes[kPlainMatmul], rows * (layers + kIds * kHidden));
  EXPECT_EQ(full.passes[kAttention], 3.5 * kLayers * 8 * 2 * kHidden * (64 * 65 / 2.0));

  const RunWork lora = work({"train.recompute=false", "lora.rank=4"});
  EXPECT_EQ(lora.passes[kMatmul], full.passes[kMatmul]);
  EXPECT_EQ(lora.passes[kPlainMatmul], 0);
  EXPECT_EQ(lora.passes[kThinMatmul], 3 * rows * kLayers * 4 * (8 * kHidden + 3 * (kHidden + kInner)));
  EXPECT_LT(lora.update[kUpdate], full.update[kUpdate] / 5);

  // All of a layer but its last matmul.
  EXPECT_EQ(work({"train.recomputed_layers=1", "lora.rank=4"}).passes[kMatmul] - lora.passes[kMatmul],
            rows * (kAttentionWeights + kMlpWeights * 2 / 3));
}

TEST_F(Timing, ScoresOnlyTrainedTokens) {
  const Work whole = work({"lora.rank=4"}).passes;
  write_samples(0, 49, 16);
  const Work answers = work({"lora.rank=4"}).passes;
  EXPECT_EQ(answers[kLogit], whole[kLogit] / 4);
  EXPECT_EQ(whole[kMatmul] - answers[kMatmul], 2 * 8 * 48 * (kIds * kHidden + kMlpWeights));
}

TEST_F(Timing, ComputesASharedPrefixOnce) {
  write_samples(200, 0, 20);
  EXPECT_LT(work().passes[kMatmul], work({"train.share_prefixes=false"}).passes[kMatmul] / 3);
}

TEST_F(Timing, KnowsWindowsAndExperts) {
  const Work dense = work({"lora.rank=4"}).passes;
  configure("mistral", R"(, "sliding_window": 1)");
  EXPECT_EQ(work({"lora.rank=4"}).passes[kAttention], dense[kAttention] / (65 / 2.0));
  configure("mixtral", R"(, "num_local_experts": 8, "num_experts_per_tok": 2)");
  EXPECT_EQ(work({"lora.rank=4"}).passes[kMatmul] - dense[kMatmul], 2 * 8 * 64 * kLayers * (kMlpWeights + 8 * kHidden));
}

TEST_F(Timing, AddsWhatEachSettingCosts) {
  EXPECT_EQ(parts({"train.steps=6"}).steps, 3 * parts({"train.steps=2"}).steps);
  EXPECT_GT(parts({"parallel.offload=disk"}).steps, parts().steps);
  EXPECT_GT(parts({"optimizer.name=muon"}).steps, parts().steps);
  EXPECT_GT(parts({"lora.rank=4", "lora.quantize=nf4"}).steps, parts({"lora.rank=4"}).steps);
  EXPECT_GT(parts({"lora.rank=4", "lora.dora=true"}).steps, parts({"lora.rank=4"}).steps);
  EXPECT_GT(parts().checkpoints, parts({"lora.rank=4"}).checkpoints);
  EXPECT_EQ(parts({"checkpoint.every=0"}).checkpoints, 0);
  // With steps that take no time, none hides a checkpoint.
  EXPECT_DOUBLE_EQ(parts({"train.steps=7", "checkpoint.every=2"}, 1, kHash).checkpoints,
                   4 * parts({}, 1, kHash).checkpoints);
}

TEST_F(Timing, CountsEachValidation) {
  EXPECT_EQ(parts().validation, 0);
  const auto validating = [&](const std::string& every) {
    return parts({"data.validation=" + data_.string(), "train.steps=8", "lora.rank=4", "train.eval_every=" + every})
        .validation;
  };
  EXPECT_GT(validating("8"), 0);
  EXPECT_NEAR((validating("2") - validating("8")) / (validating("4") - validating("8")), 3, 1e-9);
}

TEST_F(Timing, RanksShareTheCores) {
  EXPECT_EQ(work({}, 2).passes[kMatmul], work().passes[kMatmul] / 2);
  EXPECT_DOUBLE_EQ(parts({}, 2, kMatmul).steps, parts({}, 1, kMatmul).steps);
  EXPECT_GT(parts({}, 2, kFileCopy).steps, 0);
}

TEST_F(Timing, CountsReferencesAndSampling) {
  data_.clear();
  const auto of = [&](Words words) {
    words.insert(words.end(), {"data.max_length=128", "train.steps=5", "train.recompute=false"});
    return work(words);
  };
  const RunWork without_reference = of({"objective.name=simpo", "lora.rank=4"});
  EXPECT_EQ(of({"objective.name=dpo", "lora.rank=4"}).passes[kMatmul], 1.5 * without_reference.passes[kMatmul]);
  // With all weights trained, the reference comes before step 1.
  EXPECT_EQ(of({"objective.name=dpo"}).start[kMatmul], 5 * 0.5 * without_reference.passes[kMatmul]);
  const auto sampling = [&](const char* most) {
    return of({"objective.name=grpo", "objective.reward=number", fmt::format("objective.max_tokens={}", most)})
        .sampling;
  };
  EXPECT_GT(sampling("16")[kDecodingMatmul], 0);
  EXPECT_EQ(sampling("32")[kDecodingMatmul], 2 * sampling("16")[kDecodingMatmul]);
}

TEST_F(Timing, MeasuresNothingForARunThatItCannotTime) {
  const auto why = [](const planning::Forecast& of) {
    const Estimate estimate =
        Estimate::of(of, [](const timing::Setup&) -> Speeds { throw RunError("asked for speeds"); });
    EXPECT_EQ(estimate.steps, 2);
    EXPECT_FALSE(estimate.seconds);
    return estimate.why_unknown;
  };
  EXPECT_THAT(why(forecast({"parallel.memory_limit=1MiB"})), HasSubstr("does not fit"));
  EXPECT_THAT(why(forecast({}, 1, /*hosts=*/2)), HasSubstr("network"));
  EXPECT_THAT(why(forecast({"device=cuda", "parallel.memory_limit=80GiB"}, 64)), HasSubstr("GPUs"));
  EXPECT_EQ(why(forecast({})), "asked for speeds");
}

TEST(Speeds, ExplainReadingsThatMixKinds) {
  const Speeds speeds =
      Speeds::fit(std::vector<Reading>{{kMatmul, {{kMatmul, 512}, {kPackedWeight, 1}}, 512 * 2 + 30},
                                       {kPackedWeight, {{kMatmul, 144}, {kPackedWeight, 1}}, 144 * 2 + 30}});
  EXPECT_NEAR(speeds.seconds[kMatmul], 2, 1e-9);
  EXPECT_NEAR(speeds.seconds[kPackedWeight], 30, 1e-9);
}

TEST(Speeds, AGpuWorksWhileItsHostMakesCalls) {
  Speeds host;
  host.seconds.fill(1);
  const Work work{{kMatmul, 10}, {kCall, 3}, {kDiskWrite, 100}};
  EXPECT_EQ(host.for_one_of(2, /*cores=*/8, /*on_gpu=*/true).time_of(work), 10 + 200);
  EXPECT_EQ(host.for_one_of(2, /*cores=*/8, /*on_gpu=*/false).time_of(work), 20 + 3 + 200);
}

class CachedSpeeds : public ::testing::Test {
 protected:
  // The speed that a plan goes by at that time, if a measurement would give this one.
  double at(std::chrono::minutes time, double measured, bool is_disturbed = false) const {
    Measurement measurement{.was_disturbed = is_disturbed};
    measurement.speeds.seconds.fill(measured);
    const SpeedCache::Clock::time_point now = SpeedCache::Clock::time_point(10000h) + time;
    return SpeedCache(folder_.path() / "speeds").find("key", [&] { return measurement; }, now).seconds[kMatmul];
  }

  testing::ScratchFolder folder_;
};

TEST_F(CachedSpeeds, LastADay) {
  EXPECT_EQ(at(0h, 1), 1);
  EXPECT_EQ(at(23h, 2), 1);
  EXPECT_EQ(at(25h, 3), 3);
  EXPECT_EQ(at(-100h, 4), 4) << "the clock was set back";
}

TEST_F(CachedSpeeds, OfABusyMachineSoonGoAndReplaceNoFasterOnes) {
  EXPECT_EQ(at(0min, 5, /*is_disturbed=*/true), 5);
  EXPECT_EQ(at(9min, 1), 5);
  EXPECT_EQ(at(11min, 1), 1);
  EXPECT_EQ(at(48h, 5, /*is_disturbed=*/true), 1);
  EXPECT_EQ(at(49h, 2), 2);
}

TEST_F(CachedSpeeds, AreMeasuredAgainIfDamagedOrUnwritable) {
  folder_.write("speeds", "a file where the folder should be");
  EXPECT_EQ(at(0h, 1), 1);
  EXPECT_EQ(at(0h, 2), 2);
  fs::remove(folder_.path() / "speeds");
  EXPECT_EQ(at(0h, 3), 3);
  const fs::path file = folder_.path() / "speeds/key.json";
  Json negative = read_json_object(file);
  negative["seconds"]["hash"] = -1;
  for (double speed = 4; const std::string& text : Words{"", "{}", "[1", R"({"time": "now"})", negative.dump()}) {
    write_file_atomically(file, text);
    EXPECT_EQ(at(0h, speed), speed) << text;
    EXPECT_EQ(at(0h, 99), speed++) << text;
  }
}

TEST_F(CachedSpeeds, AreKeptApartByWhatTheyDependOn) {
  const auto key = [&](const planning::Arithmetic& arithmetic, int threads = 1, const char* version = "1") {
    return SpeedCache::key_of({arithmetic, threads, folder_.path()}, version);
  };
  const std::set keys = {key({}),
                         key({}, 2),
                         key({}, 1, "2"),
                         key({.device = recipe::Device::kCuda}),
                         key({.kernels = recipe::KernelChoice::kTuned}),
                         key({.precision = recipe::Precision::kInt8})};
  EXPECT_EQ(keys.size(), 6);
  EXPECT_TRUE(keys.contains(SpeedCache::key_of({{}, 1, folder_.path() / "a/later/run"}, "1")));
}

TEST(RoughDuration, IsInPlainWords) {
  for (const auto& [seconds, text] : std::vector<std::pair<double, std::string>>{{0.01, "1 second"},
                                                                                 {43, "45 seconds"},
                                                                                 {100, "1.5 minutes"},
                                                                                 {740, "12 minutes"},
                                                                                 {12400, "3.5 hours"},
                                                                                 {2e5, "2.5 days"}})
    EXPECT_EQ(rough_duration(seconds), text);
}

}  // namespace
}  // namespace shardtune::timing
