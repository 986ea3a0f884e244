#include "train/sample_supply.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <ranges>

#include "base/log.h"
#include "base/quantity.h"
#include "eval/evaluator.h"
#include "plan/engine.h"
#include "plan/objective_settings.h"

namespace shardtune::training {
namespace {

// Bounds the memory for the samples' views.
constexpr int64_t kSamplesAtOnce = 1 << 16;

int64_t places_in(const data::LoadedData& data) {
  return data.train.size() + (data.validation ? data.validation->size() : 0);
}

}  // namespace

int64_t SampleSupply::carried_floats(const PreparedRun& run) {
  const objective::ObjectiveOptions& objective = run.plan.objective;
  const bool carries = objective.has_paired_reference() && !planning::refers_to_base(objective, run.files.architecture);
  return carries ? 2 * places_in(run.data) : 0;
}

SampleSupply::SampleSupply(const PreparedRun& run, planning::Engine& engine, comm::Group& group,
                           std::function<void()> between_passes)
    : run_(run), data_(run.data), engine_(engine), group_(group), between_passes_(std::move(between_passes)) {}

void SampleSupply::load(const shard::StateReader& stored) {
  shard::StateReader saved = stored;
  // The stored references may be of other samples.
  if (stored && run_.plan.checkpoint.new_samples && carried_floats(run_) > 0) {
    saved = [&](const shard::StateRange& range, const ops::Matrix& values) {
      if (range.parameter->name != "carried") stored(range, values);
    };
  }
  engine_.load(run_.files.weights, saved);
  forget();
  const std::vector<Lot> missing = saved ? missing_places(/*with_training=*/true) : std::vector<Lot>();
  if (missing.empty()) return;
  const std::span<float> carried = engine_.store.carried();
  std::vector<float> known(carried.begin(), carried.end());
  engine_.load(run_.files.weights);
  std::ranges::copy(known, carried.begin());
  compute(missing);
  std::ranges::copy(carried, known.begin());
  engine_.load(run_.files.weights, saved);
  std::ranges::copy(known, carried.begin());
}

std::vector<unit::Sample> SampleSupply::of_step(int64_t step) {
  if (step == 1 && !is_complete_) {
    compute(missing_places(/*with_training=*/true));
    is_complete_ = true;
  }
  const RandomStream noise = RandomStream(run_.plan.seed).at("noise").at(step);
  std::vector<unit::Sample> samples;
  for (const int64_t index : run_.order.samples(step)) {
    for (uint64_t which = 0; unit::Sequence& sequence : samples.emplace_back(with_references(index)))
      sequence.noise_key = noise.at(index).bits(which++);
  }
  return samples;
}

std::vector<unit::Sample> SampleSupply::for_validation(bool before_training) {
  if (before_training) compute(missing_places(/*with_training=*/false));
  std::vector<unit::Sample> samples;
  for (int64_t place = data_.train.size(); place < places_in(data_); ++place) samples.push_back(with_references(place));
  return samples;
}

// How a score rounds depends on the samples beside it. Step by step, a reference rounds as the model will, and the same
// however many steps the run has.
std::vector<SampleSupply::Lot> SampleSupply::lots_in_use(bool with_training) const {
  // An epoch that leaves out samples may leave out others the next time.
  const data::SampleOrder& order = run_.order;
  const bool sees_all = order.takes_all_in_each_epoch();
  const int64_t steps = !with_training ? 0
                        : sees_all     ? std::min(run_.plan.length.steps, order.steps_per_epoch())
                                       : run_.plan.length.steps;
  std::vector<Lot> lots;
  std::vector<bool> is_listed(data_.train.size());
  for (int64_t step = 1, listed = 0; step <= steps && listed < data_.train.size(); ++step) {
    Lot lot;
    for (const int64_t place : order.samples(step)) {
      if (!is_listed[place]) lot.push_back(place);
      is_listed[place] = true;
    }
    listed += std::ssize(lot);
    if (!lot.empty()) lots.push_back(std::move(lot));
  }
  shard::for_each_range(places_in(data_) - data_.train.size(), kSamplesAtOnce, [&](shard::Range range) {
    Lot& lot = lots.emplace_back(range.count);
    std::iota(lot.begin(), lot.end(), data_.train.size() + range.first);
  });
  return lots;
}

std::vector<SampleSupply::Lot> SampleSupply::missing_places(bool with_training) {
  const std::span<float> carried = engine_.store.carried();
  if (carried_floats(run_) == 0) return {};
  const auto is_known = [&](int64_t place) { return carried[2 * place] != 0 && carried[2 * place + 1] != 0; };
  std::vector<Lot> missing = lots_in_use(with_training);
  for (Lot& lot : missing) std::erase_if(lot, is_known);
  std::erase(missing, Lot());
  // Ranks that healed from a replica while it computed them may have been given different parts.
  const int64_t count = std::ranges::distance(missing | std::views::join);
  return std::ranges::count(group_.gather(count), count) == group_.size() ? missing : lots_in_use(with_training);
}

void SampleSupply::compute(std::span<const Lot> lots) {
  if (lots.empty()) return;
  std::vector<int64_t> places;
  std::ranges::copy(lots | std::views::join, std::back_inserter(places));
  log::info("computing the reference's log-probabilities of {}", counted(std::ssize(places), "sample"));
  std::vector<double> scores;
  eval::with_progress("reference", between_passes_, [&](const auto& listener) {
    for (int64_t before = 0; const Lot& lot : lots) {
      std::vector<unit::Sample> samples;
      samples.reserve(lot.size());
      for (const int64_t place : lot) samples.push_back(sample_in(place));
      const auto count_samples = [&](int64_t done, int64_t passes) {
        listener(before + std::ssize(lot) * done / passes, std::ssize(places));
      };
      std::ranges::copy(engine_.stepper.score(samples, count_samples), std::back_inserter(scores));
      before += std::ssize(lot);
    }
  });
  for (size_t i = 0; i < scores.size(); ++i) {
    if (!std::isfinite(scores[i]))
      throw RunError("the reference's log-probabilities are not finite; check the model's weights for NaN or infinity");
    engine_.store.carried()[2 * places[i / 2] + i % 2] =
        std::min(static_cast<float>(scores[i]), -std::numeric_limits<float>::min());
  }
}

unit::Sample SampleSupply::sample_in(int64_t place) const {
  const bool validates = data_.validation && place >= data_.train.size();
  return validates ? planning::sample_at(*data_.validation, place - data_.train.size())
                   : planning::sample_at(data_.train, place);
}

unit::Sample SampleSupply::with_references(int64_t place) const {
  unit::Sample sample = sample_in(place);
  const std::span<float> carried = engine_.store.carried();
  for (size_t which = 0; carried_floats(run_) > 0 && which < sample.size(); ++which) {
    expect(carried[2 * place + which] != 0, "a reference for every sample that the run uses");
    sample[which].reference = carried[2 * place + which];
  }
  return sample;
}

}  // namespace shardtune::training
