#include "plan/timing/rows.h"

#include <algorithm>
#include <ranges>

namespace shardtune::timing {
namespace {

using Step = planning::Workload::Step;

void add_busiest_rank(const Step& step, int ranks, const step::Batching& batching, double times, Rows& rows) {
  const auto rows_in = [&](const std::vector<step::Pass>& passes) {
    int64_t count = 0;
    for (const step::MicroBatch& micro_batch : passes | std::views::join) count += step.forest.rows(micro_batch);
    return count;
  };
  const std::vector<step::Pass> passes = std::ranges::max(step::partition(step.forest, ranks, batching), {}, rows_in);
  rows.passes += times * static_cast<double>(passes.size());
  for (const step::MicroBatch& micro_batch : passes | std::views::join) {
    int64_t trained = 0;
    for (const int64_t sample : micro_batch) trained += step.trained[sample];
    rows.scored += times * static_cast<double>(std::min(trained, step.forest.rows(micro_batch)));
    rows.micro_batches += micro_batch.empty() ? 0 : times;
    for (const step::Forest::Branch& branch : step.forest.lay_out(micro_batch))
      rows.stretches.push_back({static_cast<double>(branch.shared_rows), static_cast<double>(branch.own_rows), times});
  }
}

}  // namespace

Rows Rows::of(std::span<const Step> steps, int ranks, const step::Batching& batching) {
  Rows rows;
  for (const Step& step : steps) add_busiest_rank(step, ranks, batching, 1 / static_cast<double>(steps.size()), rows);
  return rows;
}

Rows Rows::of(const data::Dataset& set, const planning::Plan& plan, int ranks) {
  constexpr int64_t kMostSamples = 2048;
  const int64_t count = std::min(set.size(), kMostSamples);
  Rows rows;
  if (count == 0) return rows;
  const std::unique_ptr<objective::Objective> objective = objective::make_objective(plan.objective, 1);
  std::vector<unit::Sample> samples;
  std::vector<int64_t> trained(count);
  for (int64_t i = 0; i < count; ++i) {
    const unit::Sample& sample = samples.emplace_back(planning::sample_at(set, i * set.size() / count));
    for (size_t which = 0; which < sample.size(); ++which)
      trained[i] += objective->as_scored(sample, which).trained_tokens();
  }
  // Scoring fills whatever room the steps need.
  const model::DecoderOptions& room = plan.engine.decoder;
  add_busiest_rank({step::Forest(samples, *objective, plan.engine.sharing), std::move(trained)}, ranks,
                   {room.micro_batch_tokens, room.pass_tokens / room.micro_batch_tokens, plan.arithmetic.exact},
                   static_cast<double>(set.size()) / static_cast<double>(count), rows);
  return rows;
}

double Rows::tokens() const {
  double count = 0;
  for (const Stretch& stretch : stretches) count += stretch.sequences * stretch.rows;
  return count;
}

double Rows::keys(int64_t window) const {
  const auto seen_before = [&](double position) {
    const double widest = window > 0 ? std::min(static_cast<double>(window), position) : position;
    return widest * (widest + 1) / 2 + (position - widest) * widest;
  };
  double count = 0;
  for (const Stretch& stretch : stretches)
    count += stretch.sequences * (seen_before(stretch.first + stretch.rows) - seen_before(stretch.first));
  return count;
}

}  // namespace shardtune::timing
