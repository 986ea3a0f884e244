// Whole steps on a device that is not the host. See stand_in/streams.h for what it refuses.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "comm/device_links.h"
#include "device/stand_in/streams.h"
#include "ops/gpu.h"
#include "ops/gpu/stream_kernels.h"
#include "step/tiny_run.h"

namespace shardtune::testing {
namespace {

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

TEST_P(DeviceMatrix, SoDoTheControlsAndRanksWithoutLinks) {
  for (uint64_t trial = 0; trial < 4; ++trial) {
    const RandomStream random = RandomStream(trial).at(plain_.lora).at(static_cast<uint64_t>(offload_));
    TinySettings settings = with_random_controls(on_gpu(plain_, Strategy::kNoShard, offload_), random);
    settings.store.offload = offload_;
    settings.store.replicas = 1;
    if (trial % 2 == 1) settings.link = nullptr;
    EXPECT_TRUE(equals(train(settings, 2), reference_)) << "trial " << trial;
  }
}

INSTANTIATE_TEST_SUITE_P(LoraAndOffload, DeviceMatrix,
                         ::testing::Combine(::testing::Bool(),
                                            ::testing::Values(Offload::kNone, Offload::kCpu, Offload::kDisk)));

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
  comm::Alone alone;
  TinyModel tiny(on_gpu({}, Strategy::kNoShard, Offload::kNone), alone);
  tiny.lender.spoil = [&](unit::UnitView& view) {
    ops::Matrix& weight = view.parameters.back().weight;
    const ops::Matrix on_host = tiny.arena.matrix(weight.rows, weight.cols, weight.type, ops::Place::kHost);
    tiny.kernels->copy(weight, on_host);
    weight = on_host;
  };
  const std::vector<int32_t> ids = random_ids(0, 20, 300);
  EXPECT_THAT([&] { tiny.stepper.compute(std::vector<unit::Sample>{{{ids, ids}}}); },
              ThrowsMessage<RunError>(HasSubstr("mixes the host's tensors")));
}

TEST(PlantedFaults, AMissingWaitBetweenStreamsIsRefused) {
  for (const Fault fault : {Fault::kModelDoesNotFollow, Fault::kTransfersDoNotFollow}) {
    EXPECT_THAT([=] { step_with(fault); }, ThrowsMessage<RunError>(HasSubstr("a wait is missing")));
  }
}

TEST(PlantedFaults, AHostThatDoesNotWaitReadsWhatHasNotArrived) {
  const step::Totals right = step_with(Fault::kNone);
  const step::Totals hasty = step_with(Fault::kHostDoesNotWait);
  EXPECT_LT(hasty.grad_norm, 0.99 * right.grad_norm);
}

}  // namespace
}  // namespace shardtune::testing
