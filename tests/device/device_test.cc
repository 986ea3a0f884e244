// Whole steps on a device that is not the host. See stand_in/streams.h for what it refuses.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <atomic>
#include <thread>

#include "comm/device_links.h"
#include "device/stand_in/streams.h"
#include "generate/tiny_sampling.h"
#include "model/shared_step.h"
#include "ops/gpu.h"
#include "ops/gpu/progress.h"
#include "ops/gpu/stream_kernels.h"
#include "step/tiny_run.h"

namespace shardtune::testing {
namespace {

using ops::Matrix;
using shard::Offload;
using shard::Strategy;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TinySettings on_gpu(TinySettings settings, Strategy strategy, Offload offload) {
  settings.make_kernels = [] { return ops::make_gpu_kernels(); };
  settings.link = comm::with_device_links;
  settings.store.on_gpu = true;
  settings.store.strategy = strategy;
  settings.store.offload = offload;
  return settings;
}

class DeviceMatrix : public ::testing::TestWithParam<std::tuple<bool, Offload>> {
 protected:
  TinySettings plain_{.tied = !std::get<0>(GetParam()), .lora = std::get<0>(GetParam()), .batching = {40}};
  Offload offload_ = std::get<1>(GetParam());
  Trained reference_ = train(plain_, 1);
};

TEST_P(DeviceMatrix, EveryStrategyMatchesOneRankOnTheHost) {
  for (const Strategy strategy :
       {Strategy::kNoShard, Strategy::kOptim, Strategy::kOptimGrads, Strategy::kOptimGradsParams}) {
    for (const auto [ranks, replicas] : {std::pair{1, 1}, {2, 1}, {4, 2}}) {
      if (ranks == 1 && strategy != Strategy::kNoShard) continue;
      TinySettings settings = on_gpu(plain_, strategy, offload_);
      settings.store.replicas = replicas;
      settings.store.keep_whole = {"layernorm", "v_proj"};
      EXPECT_TRUE(equals(train(settings, ranks), reference_))
          << fmt::format("strategy {}, {} ranks", int(strategy), ranks);
    }
  }
}

TEST_P(DeviceMatrix, SoDoTheControls) {
  for (uint64_t trial = 0; trial < 4; ++trial) {
    const RandomStream random = RandomStream(trial).at(plain_.lora).at(static_cast<uint64_t>(offload_));
    TinySettings settings = with_random_controls(on_gpu(plain_, Strategy::kNoShard, offload_), random);
    settings.store.offload = offload_;
    settings.store.replicas = 1;
    if (trial % 2 == 1) settings.store.bucket_elements.reset();
    EXPECT_TRUE(equals(train(settings, 2), reference_)) << "trial " << trial;
  }
}

TEST_P(DeviceMatrix, SoDoesMuon) {
  plain_.optimizer = optim::Optimizer::kMuon;
  const Trained on_host = train(plain_, 1);
  for (const auto [strategy, ranks, replicas] : {std::tuple{Strategy::kNoShard, 1, 1},
                                                 {Strategy::kNoShard, 2, 1},
                                                 {Strategy::kOptimGradsParams, 3, 1},
                                                 {Strategy::kOptim, 4, 2}}) {
    TinySettings settings = on_gpu(plain_, strategy, offload_);
    settings.store.replicas = replicas;
    EXPECT_TRUE(equals(train(settings, ranks), on_host)) << ranks << " ranks";
  }
}

INSTANTIATE_TEST_SUITE_P(LoraAndOffload, DeviceMatrix,
                         ::testing::Combine(::testing::Bool(),
                                            ::testing::Values(Offload::kNone, Offload::kCpu, Offload::kDisk)));

TEST(Device, SamplesWhatTheHostDoes) {
  comm::Alone alone;
  TinyRound round;
  round.sampling.repetition_penalty = 1.2;
  for (const char* family : {"mistral", "deepseek_v3", "gemma4_text", "qwen3_5_text"}) {
    SCOPED_TRACE(family);
    TinyModel on_host(tiny_family(family), alone);
    TinyModel on_device(on_gpu(tiny_family(family), Strategy::kNoShard, Offload::kNone), alone);
    expect_same_samples(round.run(on_device, alone), round.run(on_host, alone));
  }
}

TEST(Device, GivesSharedPrefixesTheGradientsOfSeparateSamplesOnTheHost) {
  for (const char* family : kFamiliesOfEachMixer) {
    SCOPED_TRACE(family);
    expect_same_step_as_a_tree(on_gpu(tiny_family(family), Strategy::kNoShard, Offload::kNone),
                               step_on_alike_samples(tiny_family(family)));
  }
}

TEST(Device, DrawsFromAWholeSoftmaxAndRefusesLogitsThatAreNotFinite) {
  constexpr int64_t kIds = 5003;
  std::vector<float> logits(6 * kIds);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = RandomStream(1).normal(i);
  for (int64_t row = 0; const float value : {NAN, INFINITY, -INFINITY}) logits[++row * kIds - 1] = value;
  std::vector<ops::RowSampling> rows;
  rows.reserve(6);
  for (uint64_t row = 0; row < 6; ++row) rows.push_back({.is_greedy = row % 2 == 0, .key = ~row});
  const auto ids_from = [&](const std::unique_ptr<ops::Kernels>& kernels) {
    ops::Arena arena(*kernels);
    const Matrix in = arena.matrix(6, kIds, ops::DType::kF32);
    const Matrix out = arena.matrix(6, ops::kSampledSize, ops::DType::kF32);
    kernels->copy(ops::host_matrix(std::span(logits), 6), in);
    kernels->sample_tokens(in, rows, out);
    std::vector<float> all(out.size());
    kernels->copy(out, ops::host_matrix(std::span(all), 6));
    std::vector<float> ids;
    for (size_t i = ops::kSampledId; i < all.size(); i += ops::kSampledSize) ids.push_back(all[i]);
    return ids;
  };
  const std::vector<float> ids = ids_from(ops::make_gpu_kernels());
  EXPECT_EQ(ids, ids_from(ops::make_tuned_kernels()));
  EXPECT_EQ(std::ranges::count(ids, -1), 3);
}

TEST(Device, Fp8GathersRoundAsOnTheHost) {
  TinySettings plain{.batching = {40}};
  plain.store.gather_type = shard::GatherType::kFp8;
  const Trained reference = train(plain, 2);
  for (const Strategy strategy : {Strategy::kOptim, Strategy::kOptimGradsParams}) {
    for (const std::optional<int64_t> bucket : {std::optional<int64_t>(), std::optional<int64_t>(1)}) {
      TinySettings settings = on_gpu(plain, strategy, Offload::kNone);
      settings.store.bucket_elements = bucket;
      const Trained run = train(settings, 2);
      for (const auto metric : {&step::Totals::loss, &step::Totals::grad_norm})
        EXPECT_NEAR(run.steps[0].*metric, reference.steps[0].*metric, 1e-4 * reference.steps[0].*metric);
    }
  }
}

// Counts what the store's lanes ask of their streams, NCCL's calls included.
class CountingKernels final : public ops::gpu::StreamKernels {
 public:
  CountingKernels(int64_t& lanes_count, bool counts)
      : StreamKernels({at::kPrivateUse1, 0}), count_(lanes_count), counts_(counts) {}

  std::unique_ptr<Kernels> another() const override { return std::make_unique<CountingKernels>(count_, true); }

  void enqueue(const std::function<void()>& work) override {
    count();
    StreamKernels::enqueue(work);
  }
  void start_copy(Matrix in, Matrix out) override {
    count();
    StreamKernels::start_copy(in, out);
  }
  void copy(Matrix in, Matrix out, ops::Write write) override {
    count();
    StreamKernels::copy(in, out, write);
  }
  void encode_fp8(Matrix blocks, Matrix packed) override {
    count();
    StreamKernels::encode_fp8(blocks, packed);
  }
  void decode_fp8(Matrix packed, Matrix blocks) override {
    count();
    StreamKernels::decode_fp8(packed, blocks);
  }
  void sum(std::span<const Matrix> vectors, float scale, Matrix out, ops::Write write) override {
    count();
    StreamKernels::sum(vectors, scale, out, write);
  }

 private:
  void count() {
    if (counts_) ++count_;
  }

  int64_t& count_;
  bool counts_;
};

struct Work {
  bool operator==(const Work&) const = default;
  int64_t collectives = 0;
  int64_t launches = 0;
};

// Gathers one unit and reduces its gradient, in each of two passes. Rank r's gradient is r + 1 everywhere, so that
// every sum is exact in bf16 too.
Work work_for_a_unit(shard::StoreOptions options, int ranks, int64_t rows) {
  const std::vector<unit::Unit> units = {
      {"unit", {{.name = "w", .shape = {rows, 1000}, .rows = rows, .trained = true}}}};
  options.on_gpu = true;
  Work work;
  on_thread_ranks(ranks, [&](comm::Group& hosts) {
    ops::select_gpu(0);
    const std::unique_ptr<comm::Group> group = comm::with_device_links(hosts);
    int64_t launches = 0;
    CountingKernels kernels(launches, /*counts=*/false);
    ops::Arena arena(kernels);
    shard::ShardedStore store(units, options, kernels, arena, *group);
    store.load([](const unit::Parameter&, int64_t, const Matrix& values) { std::ranges::fill(floats(values), 1.0F); });
    std::vector<float> gradient(rows * 1000, static_cast<float>(hosts.rank() + 1));
    const unit::Visit visit{0, true, true};
    store.begin_step(4);
    for (const bool is_last : {false, true}) {
      if (is_last) store.expect_last_pass();
      store.begin_pass({&visit, 1});
      const unit::UnitView& view = store.acquire(0);
      kernels.copy(ops::host_matrix(std::span(gradient), rows), view.parameters[0].grad, view.grad_write);
      store.release();
      store.end_pass();
    }
    const double each = ranks * (ranks + 1) / (options.average_in_collective ? 4.0 : 1.0);
    EXPECT_NEAR(store.gradient_norm() / std::sqrt(gradient.size()), each, 1e-5 * each);
    if (hosts.rank() == 0) work = {store.traffic().collectives, launches};
  });
  return work;
}

TEST(Device, AUnitTakesTheSameCallsWhateverItsSizeAndTheRanks) {
  const shard::StoreOptions narrow{.reduce_type = ops::DType::kBF16, .gather_type = shard::GatherType::kFp8};
  const std::vector<std::pair<shard::StoreOptions, Work>> cases = {
      {{.strategy = Strategy::kNoShard}, {1, 1}},
      {{.strategy = Strategy::kNoShard, .average_in_collective = true, .reduce_type = ops::DType::kBF16}, {1, 3}},
      {{.strategy = Strategy::kOptim}, {2, 2}},
      {{.strategy = Strategy::kOptimGrads, .average_in_collective = true}, {3, 5}},
      {{}, {3, 4}},
      {narrow, {3, 9}}};
  for (const auto& [options, work] : cases) {
    for (const int ranks : {2, 3}) EXPECT_EQ(work_for_a_unit(options, ranks, 9), work) << ranks << " ranks";
  }
  EXPECT_EQ(work_for_a_unit({}, 2, 4500), (Work{3, 4}));
  for (const int ranks : {4, 6}) {
    EXPECT_EQ(work_for_a_unit({.replicas = 2}, ranks, 9), (Work{4, 5}));
    EXPECT_EQ(work_for_a_unit({.replicas = 2, .reduce_type = ops::DType::kBF16}, ranks, 9), (Work{4, 10}));
  }
}

TEST(Device, ABucketSizeThatIsGivenCutsAUnit) {
  for (const ops::DType type : {ops::DType::kF32, ops::DType::kBF16}) {
    EXPECT_EQ(work_for_a_unit({.bucket_elements = 2048, .reduce_type = type}, 2, 9).collectives, 3 * 5);
    EXPECT_EQ(work_for_a_unit({.strategy = Strategy::kNoShard, .bucket_elements = 2048, .reduce_type = type}, 2, 9)
                  .collectives,
              5);
  }
}

TEST(Device, AStepAndAValidationTalkOnlyToARanksNeighbours) {
  const Json experts = {{"model_type", "mixtral"}, {"num_local_experts", 3}, {"num_experts_per_tok", 2}};
  const TinySettings settings = on_gpu({.config = experts}, Strategy::kOptimGradsParams, Offload::kNone);
  const std::vector<int32_t> ids = random_ids(0, 5, 300);
  const std::vector<unit::Sample> samples(6, {{ids, ids}});
  // Of six ranks, the one opposite is no neighbour.
  on_thread_ranks(6, [&](comm::Group& hosts) {
    ops::select_gpu(0);
    const std::unique_ptr<comm::Group> linked = comm::with_device_links(hosts);
    PeerLog group(*linked);
    TinyModel tiny(settings, group);
    const double loss = tiny.stepper.compute(samples).loss;
    EXPECT_NEAR(tiny.stepper.evaluate(samples).totals.loss, loss, 1e-5 * loss);
    EXPECT_THAT(group.peers, ::testing::IsSubsetOf(comm::neighbours_of(group.rank(), 6)));
  });
}

TEST(Device, AStepOfSeveralPassesWaitsOnce) {
  for (const Offload offload : {Offload::kNone, Offload::kCpu}) {
    comm::Alone alone;
    TinyModel tiny(on_gpu({.batching = {1}}, Strategy::kNoShard, offload), alone);
    const std::vector<int32_t> ids = random_ids(0, 20, 300);
    const std::vector<unit::Sample> samples(3, {{ids, ids}});
    const int64_t before = stand_in::waits();
    for (int step = 1; step <= 4; ++step) tiny.stepper.commit(tiny.stepper.compute(samples), {}, step, 1e-3);
    EXPECT_EQ(stand_in::waits() - before, 4);
  }
}

enum class Fault : uint8_t { kNone, kShardOnTheHost, kModelDoesNotFollow, kTransfersDoNotFollow, kHostDoesNotWait };

class FaultyKernels final : public ops::gpu::StreamKernels {
 public:
  FaultyKernels(Fault fault, bool is_the_models)
      : StreamKernels({at::kPrivateUse1, 0}), fault_(fault), is_the_models_(is_the_models) {}

  std::unique_ptr<Kernels> another() const override { return std::make_unique<FaultyKernels>(fault_, false); }

  ops::Allocation allocate(int64_t bytes) override {
    return fault_ == Fault::kShardOnTheHost ? allocate_pinned(bytes) : StreamKernels::allocate(bytes);
  }

  void follow(const ops::Mark& mark) override {
    if (fault_ != (is_the_models_ ? Fault::kModelDoesNotFollow : Fault::kTransfersDoNotFollow))
      StreamKernels::follow(mark);
  }

  void finish() override {
    if (fault_ != Fault::kHostDoesNotWait) StreamKernels::finish();
  }

 private:
  Fault fault_;
  bool is_the_models_;
};

step::Totals step_with(Fault fault) {
  ops::select_gpu(0);
  TinySettings settings = on_gpu({}, Strategy::kNoShard, Offload::kCpu);
  settings.make_kernels = [=] { return std::make_unique<FaultyKernels>(fault, true); };
  comm::Alone alone;
  TinyModel tiny(settings, alone);
  const std::vector<int32_t> ids = random_ids(0, 20, 300);
  return tiny.stepper.compute(std::vector<unit::Sample>{{{ids, ids}}});
}

TEST(PlantedFaults, MemoryOnTheWrongDeviceIsRefused) {
  EXPECT_THAT([] { step_with(Fault::kShardOnTheHost); }, ThrowsMessage<RunError>(HasSubstr("not on its device")));
}

// As torchtune once left offloaded shards where a checkpoint had put them.
TEST(PlantedFaults, AShardThatIsLentFromTheHostIsRefused) {
  const auto step_in = [](ops::GpuForms forms) {
    TinySettings settings = on_gpu({}, Strategy::kNoShard, Offload::kNone);
    settings.make_kernels = [=] { return ops::make_gpu_kernels(forms); };
    comm::Alone alone;
    TinyModel tiny(settings, alone);
    tiny.lender.spoil = [&](unit::UnitView& view) {
      Matrix& weight = view.parameters.back().weight;
      const Matrix on_host = tiny.arena.matrix(weight.rows, weight.cols, weight.type, ops::Place::kHost);
      tiny.kernels->copy(weight, on_host);
      weight = on_host;
    };
    const std::vector<int32_t> ids = random_ids(0, 20, 300);
    tiny.stepper.compute(std::vector<unit::Sample>{{{ids, ids}}});
  };
  EXPECT_THAT([&] { step_in(ops::GpuForms::kFused); }, ThrowsMessage<RunError>(HasSubstr("not on its device")));
  EXPECT_THAT([&] { step_in(ops::GpuForms::kPortable); },
              ThrowsMessage<RunError>(HasSubstr("mixes the host's tensors")));
}

TEST(PlantedFaults, AMissingWaitBetweenStreamsIsRefused) {
  for (const Fault fault : {Fault::kModelDoesNotFollow, Fault::kTransfersDoNotFollow}) {
    EXPECT_THAT([=] { step_with(fault); }, ThrowsMessage<RunError>(HasSubstr("a wait is missing")));
  }
}

TEST(PlantedFaults, SoIsOneBeforeOrAfterACollective) {
  for (const Fault fault : {Fault::kModelDoesNotFollow, Fault::kTransfersDoNotFollow}) {
    TinySettings settings = on_gpu({}, Strategy::kNoShard, Offload::kNone);
    settings.make_kernels = [=] { return std::make_unique<FaultyKernels>(fault, true); };
    const std::vector<int32_t> ids = random_ids(0, 20, 300);
    on_thread_ranks(2, [&](comm::Group& hosts) {
      ops::select_gpu(0);
      const std::unique_ptr<comm::Group> group = comm::with_device_links(hosts);
      TinyModel tiny(settings, *group);
      EXPECT_THAT([&] { tiny.stepper.compute(std::vector<unit::Sample>(2, {{ids, ids}})); },
                  ThrowsMessage<RunError>(HasSubstr("a wait is missing")));
    });
  }
}

TEST(PlantedFaults, AHostThatDoesNotWaitReadsWhatHasNotArrived) {
  const step::Totals right = step_with(Fault::kNone);
  const step::Totals hasty = step_with(Fault::kHostDoesNotWait);
  EXPECT_LT(hasty.grad_norm, 0.99 * right.grad_norm);
}

TEST(GpuActivity, CountsTheLooksThatFindUnfinishedWork) {
  const std::unique_ptr<ops::Kernels> kernels = ops::make_gpu_kernels();
  ops::gpu::Progress progress;
  const std::jthread prober([&](const std::stop_token& stop) { ops::gpu::probe(0, progress, stop); });
  const auto share_of_next_looks = [] {
    const auto after_looks = [](int64_t count) {
      for (const int64_t last = ops::gpu::activity().looks + count; ops::gpu::activity().looks < last;)
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      return ops::gpu::activity();
    };
    const ops::gpu::Activity before = after_looks(2);  // One may be under way.
    const ops::gpu::Activity after = after_looks(3);
    return static_cast<double>(after.busy_looks - before.busy_looks) / static_cast<double>(after.looks - before.looks);
  };
  EXPECT_EQ(share_of_next_looks(), 0);
  const auto is_over = std::make_shared<std::atomic<bool>>(false);
  {
    const auto held = stand_in::lock();
    stand_in::hold_stream([is_over] { return is_over->load(); });
  }
  EXPECT_EQ(share_of_next_looks(), 1);
  *is_over = true;
  EXPECT_EQ(share_of_next_looks(), 0);
}

}  // namespace
}  // namespace shardtune::testing
