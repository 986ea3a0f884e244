#pragma once

#include "step/thread_ranks.h"
#include "step/tiny_model.h"
#include "support/support.h"

namespace shardtune::testing {

struct Trained {
  std::vector<step::Totals> steps;
  Tensors start;
  Tensors end;
  int64_t shared_tokens = 0;
};

// Three clipped steps. The second has one sample, which leaves all ranks but one without any.
inline Trained train(TinySettings settings, int ranks) {
  const ScratchFolder offload_dir;
  settings.store.offload_dir = offload_dir.path();
  const optim::OptimizerOptions optimizer{.name = settings.optimizer, .weight_decay = 0.1, .clip = 0.01};
  settings.store.optimizer_state = optim::optimizer_state(optimizer);
  settings.store.whole_matrices = optimizer.name == optim::Optimizer::kMuon;
  // ATen has nothing to compile for a new shape, which makes hundreds of tiny runs much quicker.
  if (!settings.store.on_gpu) settings.make_kernels = ops::make_portable_kernels;
  std::array<std::vector<int32_t>, 19> texts;
  for (size_t i = 0; i < texts.size(); ++i) {
    texts[i] = random_ids(i, 3 + RandomStream(i).bits(99) % 20, settings.vocabulary);
    if (!settings.opens_alike || i == 0) continue;
    // It goes on from any point of one of the last three, or is all of that and no more.
    const std::vector<int32_t>& earlier = texts[i - 1 - RandomStream(i).bits(98) % std::min<size_t>(i, 3)];
    if (i % 5 == 0) texts[i].clear();
    const size_t common = std::min<size_t>(earlier.size(), 2 + RandomStream(i).bits(97) % 30);
    texts[i].insert(texts[i].begin(), earlier.begin(), earlier.begin() + common);
  }

  Trained result;
  on_thread_ranks(ranks, [&](comm::Group& group) {
    ops::run_kernels_on_this_thread_only();
    const std::unique_ptr<comm::Group> linked = settings.link ? settings.link(group) : nullptr;
    TinyModel tiny(settings, linked ? *linked : group);
    Trained run{.start = trained_weights(tiny.store, *tiny.kernels, group)};
    for (size_t next = 0; const int count : {9, 1, 9}) {
      std::vector<unit::Sample> samples;
      for (int i = 0; i < count; ++i, ++next) samples.push_back({{texts[next], texts[next]}});
      run.steps.push_back(tiny.stepper.compute(samples));
      run.shared_tokens += tiny.stepper.shared_tokens().value_or(0);
      tiny.stepper.commit(run.steps.back(), optimizer, std::ssize(run.steps), 1e-3);
    }
    run.end = trained_weights(tiny.store, *tiny.kernels, group);
    if (group.rank() == 0) result = run;
  });
  return result;
}

inline ::testing::AssertionResult equals(const Trained& run, const Trained& reference) {
  for (size_t i = 0; i < reference.steps.size(); ++i) {
    for (const auto metric : {&step::Totals::loss, &step::Totals::grad_norm}) {
      if (std::abs(run.steps[i].*metric - reference.steps[i].*metric) <= 1e-4 * reference.steps[i].*metric) continue;
      return ::testing::AssertionFailure()
             << "step " << i + 1 << ": " << run.steps[i].*metric << ", not " << reference.steps[i].*metric;
    }
  }
  const double error = distance(reference.end, run.end) / distance(reference.end, reference.start);
  return error <= 1e-3 ? ::testing::AssertionSuccess()
                       : ::testing::AssertionFailure() << "the weights are off by " << error;
}

// The controls that change no result.
inline TinySettings with_random_controls(TinySettings settings, const RandomStream& random) {
  auto choose = [&, draws = uint64_t{0}](int count) mutable { return static_cast<int>(random.bits(draws++) % count); };
  settings.recompute = choose(2) == 0;
  settings.batching = {1 + choose(30), 1 + choose(3)};
  settings.kept_ids = int64_t{256} * choose(3);
  shard::StoreOptions& store = settings.store;
  store.strategy = static_cast<shard::Strategy>(choose(4));
  store.offload = static_cast<shard::Offload>(choose(3));
  store.replicas = 1 + choose(3);
  store.keep_whole = {std::to_string(choose(1000))};
  store.bucket_elements = 1 + choose(5000);
  store.average_in_collective = choose(2) == 0;
  store.reshard_after_forward = choose(2) == 0;
  store.overlap = choose(2) == 0;
  store.fuse_grad_accumulation = choose(2) == 0;
  settings.recomputed_layers = 1 + choose(2);
  settings.tile_tokens = 12 + choose(30);
  settings.inputs_to = static_cast<model::InputOffload::To>(choose(3));
  return settings;
}

}  // namespace shardtune::testing
