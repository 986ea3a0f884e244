#include "step/stepper.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "optim/optimizer.h"
#include "shard/tree_sum.h"

namespace shardtune::step {
namespace {

Totals sizes_of(std::span<const unit::Sample> samples) {
  Totals totals{.samples = std::ssize(samples)};
  for (const unit::Sample& sample : samples) {
    for (const unit::Sequence& sequence : sample) {
      totals.tokens += std::ssize(sequence.ids);
      totals.trained_tokens += sequence.trained_tokens();
    }
  }
  return totals;
}

int64_t rows_saved(const Forest& forest, std::span<const MicroBatch> micro_batches) {
  if (!forest.shares()) return 0;
  int64_t saved = forest.rows_apart();
  for (const MicroBatch& micro_batch : micro_batches) saved -= forest.rows(micro_batch);
  return saved;
}

// Multiples of a power of two add up without rounding, and so alike in any order, until they reach 2^53 of it.
constexpr double kLossUnit = 0x1p-40;
constexpr double kShareUnit = 0x1p-20;
double to_multiple(double value, double unit) { return std::round(value / unit) * unit; }

void append_references(const unit::Sample& sample, std::vector<double>& references) {
  for (const unit::Sequence& sequence : sample) references.push_back(sequence.reference.value_or(NAN));
}

// Takes the first `count` values off `rest`, unless that has none.
template <typename T>
std::span<T> take(std::span<T>& rest, size_t count) {
  if (rest.empty()) return {};
  return std::exchange(rest, rest.subspan(count)).first(count);
}

// A step whose completions are all masked has nothing to count.
objective::StepSize divisor(objective::StepSize size) {
  size.count = std::max(size.count, 1.0);
  return size;
}

}  // namespace

Stepper::Stepper(model::Decoder& decoder, shard::ShardedStore& store, const objective::Objective& objective,
                 ops::Kernels& kernels, comm::Group& group, const Batching& batching, const Sharing& sharing)
    : decoder_(decoder),
      store_(store),
      objective_(objective),
      kernels_(kernels),
      group_(group),
      batching_(batching),
      sharing_(sharing),
      late_loss_(kernels) {
  expect(!sharing || (decoder.options().shares_prefixes && !balances()), "a decoder that takes branches");
}

Totals Stepper::compute(std::span<const unit::Sample> samples, const PassListener& on_progress) {
  run(samples, samples, on_progress);
  Totals totals = sizes_of(samples);
  // In this order, one wait for the device serves both.
  totals.grad_norm = store_.gradient_norm();
  totals.loss = collect_loss(samples, count(samples) / divisor(count(samples)));
  return totals;
}

objective::StepSize Stepper::count(std::span<const unit::Sample> samples) const {
  objective::StepSize size;
  for (const unit::Sample& sample : samples) {
    size.count += objective_.count(sample);
    size.first_tokens += static_cast<double>(objective_.as_scored(sample, 0).trained_tokens());
  }
  return size;
}

Totals Stepper::compute_part(std::span<const unit::Sample> samples, std::span<const unit::Sample> whole,
                             const PassListener& on_progress) {
  expect(!is_exact(), "exact parts to be whole micro-batches");
  run(samples, whole, on_progress);
  Totals totals = sizes_of(samples);
  totals.loss = collect_loss(whole, count(samples) / divisor(count(whole)));
  return totals;
}

std::vector<int64_t> Stepper::micro_batch_rows(std::span<const unit::Sample> whole) const {
  const Forest forest = work_in(whole).forest;
  std::vector<int64_t> rows;
  for (const MicroBatch& micro_batch : cut_exactly(forest, batching_.micro_batch_tokens))
    rows.push_back(forest.rows(micro_batch));
  return rows;
}

Totals Stepper::compute_micro_batches(std::span<const unit::Sample> whole, std::span<const int64_t> chosen,
                                      const PassListener& on_progress) {
  expect(is_exact(), "exact batching");
  const Work work = work_in(whole);
  const std::vector<MicroBatch> all = cut_exactly(work.forest, batching_.micro_batch_tokens);
  // What no micro-batch has goes with the first: the idle samples, and the balancing loss.
  const bool has_first = std::ranges::count(chosen, 0) > 0;
  std::vector<unit::Sample> samples;
  if (has_first) std::ranges::copy_if(whole, std::back_inserter(samples), std::bind_front(&Stepper::is_idle, this));
  std::vector<MicroBatch> own;
  for (int64_t index = 0; index < std::ssize(all); ++index) {
    if (std::ranges::count(chosen, index) == 0) continue;
    for (const int64_t sample : own.emplace_back(all[index])) samples.push_back(work.active[sample]);
  }
  shared_tokens_ = rows_saved(work.forest, all);
  run_passes(work, deal_singly(std::move(own), group_.size())[group_.rank()], whole, std::ssize(all), on_progress);
  Totals totals = sizes_of(samples);
  totals.loss = collect_loss(whole, has_first ? count(whole) / divisor(count(whole)) : 0);
  return totals;
}

void Stepper::commit(const Totals& computed, const optim::OptimizerOptions& optimizer, int64_t step, double rate) {
  if (is_exact() && std::isfinite(computed.loss) && !std::isfinite(computed.grad_norm)) {
    throw RunError(
        "step {}: the gradient is not finite, or is too large for train.exact ({:g} in one element, over the step's "
        "micro-batches), so the step was not applied; set train.exact=false, or lower optimizer.lr and choose a new "
        "output",
        step, ops::fixed_limit(1));
  }
  if (!std::isfinite(computed.loss) || !std::isfinite(computed.grad_norm)) {
    throw RunError(
        "step {}: the {} is not finite, so the step was not applied; {}", step,
        std::isfinite(computed.loss) ? "gradient" : "loss",
        step == 1 ? "check the model's weights for NaN or infinity" : "lower optimizer.lr, and choose a new output");
  }
  optim::apply_optimizer(optimizer, step, rate, computed.grad_norm, kernels_, store_);
}

std::vector<double> Stepper::score(std::span<const unit::Sample> samples, const PassListener& on_progress,
                                   bool of_reference) {
  // It fills whatever room the steps needed.
  const model::DecoderOptions& room = decoder_.options();
  const Forest forest(samples, objective_, sharing_);
  const std::vector<std::vector<Pass>> by_rank = partition(
      forest, group_.size(), {room.micro_batch_tokens, room.pass_tokens / room.micro_batch_tokens, is_exact()});
  std::vector<double> own;
  for (int64_t done = 0; const Pass& pass : by_rank[group_.rank()]) {
    const model::Decoder::Batches batches = pack(samples, forest, pass);
    add_scores(of_reference ? references_of(batches) : decoder_.score(batches), own);
    if (on_progress) on_progress(++done, std::ssize(by_rank[0]));
  }

  std::vector<size_t> starts = {0};
  for (const unit::Sample& sample : samples) starts.push_back(starts.back() + objective_.score_count(sample));
  std::vector<double> scores(starts.back());
  std::span<const double> rest = own;
  for (const int64_t i : by_rank[group_.rank()] | std::views::join | std::views::join)
    std::ranges::copy(take(rest, starts[i + 1] - starts[i]), scores.begin() + starts[i]);
  // Each score is zero on all ranks but one.
  shard::tree_sum(group_, std::span(scores));
  return scores;
}

Evaluation Stepper::evaluate(std::span<const unit::Sample> samples, const PassListener& on_progress) {
  Evaluation evaluation{sizes_of(samples)};
  const int64_t sweeps = lacks_references(samples) ? 2 : 1;
  int64_t done = 0;
  const auto count_pass = [&](int64_t /*done*/, int64_t passes) {
    if (on_progress) on_progress(++done, sweeps * passes);
  };
  if (sweeps == 2) {
    evaluation.references = score(samples, count_pass, /*of_reference=*/true);
  } else if (objective_.needs_reference()) {
    for (const unit::Sample& sample : samples) append_references(sample, evaluation.references);
  }
  const std::vector<double> all_scores = score(samples, count_pass);

  const objective::StepSize size = count(samples);
  std::span<const double> scores = all_scores;
  std::span<const double> references = evaluation.references;
  for (const unit::Sample& sample : samples) {
    slopes_.resize(objective_.score_count(sample));
    const objective::Scored scored{sample, take(scores, slopes_.size()), take(references, slopes_.size()), size};
    const double loss = objective_.loss(scored, slopes_);
    evaluation.totals.loss += loss;
    evaluation.losses.push_back(loss / objective_.count(sample));
    std::ranges::copy(scored.scores | std::views::take(sample.size() * objective_.width()),
                      std::back_inserter(evaluation.scores));
  }
  evaluation.totals.loss /= size.count;
  return evaluation;
}

Stepper::Work Stepper::work_in(std::span<const unit::Sample> samples) const {
  std::vector<unit::Sample> active;
  std::ranges::remove_copy_if(samples, std::back_inserter(active), std::bind_front(&Stepper::is_idle, this));
  Forest forest(active, objective_, sharing_, /*whole=*/balances());
  return {std::move(active), std::move(forest)};
}

void Stepper::run(std::span<const unit::Sample> samples, std::span<const unit::Sample> whole,
                  const PassListener& on_progress) {
  const Work work = work_in(samples);
  const std::vector<std::vector<Pass>> by_rank = partition(work.forest, group_.size(), batching_);
  std::vector<MicroBatch> all;
  for (const Pass& pass : by_rank | std::views::join)
    std::ranges::remove_copy(pass, std::back_inserter(all), MicroBatch());
  shared_tokens_ = rows_saved(work.forest, all);
  run_passes(work, by_rank[group_.rank()], whole, std::ssize(all), on_progress);
}

void Stepper::run_passes(const Work& work, std::span<const Pass> passes, std::span<const unit::Sample> whole,
                         int64_t micro_batches, const PassListener& on_progress) {
  objective::StepSize size = divisor(count(whole));
  size.baseline = measure_baseline(whole, on_progress);
  const double loss_scale = store_.begin_step(size.count, micro_batches);
  if (balances()) {
    measure_balance(whole, on_progress);
    std::vector<float> slopes;
    slopes.reserve(balance_.slopes.size());
    for (const double slope : balance_.slopes)
      slopes.push_back(static_cast<float>(slope * decoder_.options().router_weight * loss_scale * size.count));
    decoder_.expert_load().set_slopes(slopes);
  }
  decoder_.expert_load().clear(/*with_shares=*/false);
  const bool asks_reference = lacks_references(work.active);
  if (objective_.has_figures()) figures_.emplace();
  loss_sum_ = settled_loss_ = 0;
  settled_figures_ = {};
  late_loss_.clear();
  for (int64_t done = 0; const Pass& pass : passes) {
    const model::Decoder::Batches batches = pack(work.active, work.forest, pass, balances());
    references_.clear();
    if (asks_reference) {
      add_scores(references_of(batches), references_);
    } else if (objective_.needs_reference()) {
      for (const unit::Sample* sample : pass_samples_) append_references(*sample, references_);
    }
    if (&pass == &passes.back()) store_.expect_last_pass();
    run_pass(batches, size, loss_scale);
    if (is_exact()) settle_pass(size);
    if (on_progress) on_progress(++done, std::ssize(passes));
  }
  if (const model::ExpertLoad& load = decoder_.expert_load(); load.experts() > 0)
    expert_load_ = LoadSummary::of(count_over_ranks(load.counts()), load.experts());
  if (figures_) figures_ = objective::Figures::sum(group_.gather(is_exact() ? settled_figures_ : *figures_));
}

void Stepper::settle_pass(const objective::StepSize& size) {
  settled_loss_ += to_multiple((std::exchange(loss_sum_, 0) - late_loss_.value()) / size.count, kLossUnit);
  late_loss_.clear();
  if (!figures_) return;
  settled_figures_ += {to_multiple(figures_->kl, kLossUnit), to_multiple(figures_->clipped, kLossUnit)};
  figures_.emplace();
}

// Like the balance, it is of the whole step on every replica.
double Stepper::measure_baseline(std::span<const unit::Sample> step, const PassListener& on_progress) {
  const std::vector<unit::OwnedSequence> texts = objective_.baseline_sequences(step);
  if (texts.empty()) return 0;
  std::vector<unit::Sample> samples;
  samples.reserve(texts.size());
  for (const unit::OwnedSequence& text : texts) samples.push_back({text.view()});
  const auto not_done = [&](int64_t /*done*/, int64_t passes) {
    if (on_progress) on_progress(0, passes);
  };
  const std::vector<double> scores = score(samples, not_done);
  const std::vector<double> references = score(samples, not_done, /*of_reference=*/true);
  double sum = 0;
  for (size_t i = 0; i < scores.size(); ++i) sum += scores[i] - references[i];
  return sum / static_cast<double>(scores.size());
}

// A replica that computes only a part of the step still routes all of it, and so needs no word from the others.
void Stepper::measure_balance(std::span<const unit::Sample> samples, const PassListener& on_progress) {
  const Forest forest(samples, objective_, {}, /*whole=*/true);
  const std::vector<Pass> passes = std::move(partition(forest, group_.size(), batching_)[group_.rank()]);
  model::ExpertLoad& load = decoder_.expert_load();
  load.clear(/*with_shares=*/true);
  std::vector<double> shares(load.experts());
  for (const Pass& pass : passes) {
    decoder_.route(pack(samples, forest, pass, /*whole=*/true));
    if (is_exact()) {
      std::ranges::transform(shares, load.shares(), shares.begin(),
                             [](double sum, double term) { return sum + to_multiple(term, kShareUnit); });
      load.clear_shares();
    }
    if (on_progress) on_progress(0, std::ssize(passes));
  }
  const std::vector<double> counts = count_over_ranks(load.counts());
  balance_ = Balance::of(counts, sum_over_ranks(is_exact() ? shares : load.shares()), sizes_of(samples).tokens);
}

// Whole numbers, whose sum is the same in any order.
std::vector<double> Stepper::count_over_ranks(std::span<const double> counts) {
  std::vector<double> sums(counts.begin(), counts.end());
  shard::tree_sum(group_, std::span(sums));
  return sums;
}

// In the order of the ranks.
std::vector<double> Stepper::sum_over_ranks(std::span<const double> values) {
  std::vector<double> sums(values.size());
  for (const std::vector<double>& part : group_.gather_spans(values))
    std::ranges::transform(sums, part, sums.begin(), std::plus());
  return sums;
}

void Stepper::run_pass(model::Decoder::Batches batches, const objective::StepSize& size, double loss_scale) {
  scores_.clear();
  if (objective_.is_linear()) {
    const ops::Matrix log_probs = decoder_.start_forward(batches);
    scores_.resize(score_count_);
    weigh(size);
    late_loss_.add(log_probs, token_weights_);
  } else {
    add_scores(decoder_.forward(batches), scores_);
    loss_sum_ += weigh(size);
  }
  for (float& weight : token_weights_) weight = static_cast<float>(weight * loss_scale);
  decoder_.backward(token_weights_);
}

// Returns the sum over the pass, and sets each weight to its derivative by the negative of the decoder's value.
double Stepper::weigh(const objective::StepSize& size) {
  std::span<const double> scores = scores_;
  std::span<const double> references = references_;
  slopes_.resize(score_count_);
  std::span<double> slopes = slopes_;
  double sum = 0;
  for (const unit::Sample* sample : pass_samples_) {
    const int64_t count = objective_.score_count(*sample);
    const objective::Scored scored{*sample, take(scores, count), take(references, count), size};
    sum += objective_.loss(scored, take(slopes, count));
    if (figures_) *figures_ += objective_.figures(scored);
  }
  token_weights_.assign(value_count_, 0);
  for (size_t i = 0; i < places_.size(); ++i) token_weights_[values_[i]] -= static_cast<float>(slopes_[places_[i]]);
  return sum;
}

double Stepper::collect_loss(std::span<const unit::Sample> whole, double share_of_balance) {
  const double balancing = balances() ? decoder_.options().router_weight * balance_.loss * share_of_balance : 0;
  double loss = 0;
  for (const double part : group_.gather(is_exact() ? settled_loss_ : loss_sum_ - late_loss_.value())) loss += part;
  return is_exact() ? loss + to_multiple(balancing, kLossUnit) : loss / divisor(count(whole)).count + balancing;
}

bool Stepper::lacks_references(std::span<const unit::Sample> samples) const {
  return objective_.needs_reference() && !samples.empty() && !samples.front().front().reference;
}

model::Decoder::Batches Stepper::pack(std::span<const unit::Sample> samples, const Forest& forest, const Pass& pass,
                                      bool whole) {
  if (batches_.size() < pass.size()) batches_.resize(pass.size());
  pass_samples_.clear();
  values_.clear();
  places_.clear();
  value_count_ = score_count_ = 0;
  for (size_t i = 0; i < pass.size(); ++i) {
    batches_[i].clear();
    const std::vector<Forest::Branch> branches = forest.lay_out(pass[i]);
    std::vector<std::vector<int32_t>> trained_rows(branches.size());
    for (const Forest::Branch& branch : branches) {
      const unit::Sequence sequence = objective_.as_scored(samples[branch.sample], branch.sequence);
      trained_rows[branch.index] = batches_[i].add(sequence, whole, branch.shared_rows);
    }
    note_values(batches_[i], trained_rows);
    for (const int64_t index : pass[i]) {
      const unit::Sample& sample = *pass_samples_.emplace_back(&samples[index]);
      objective_.place_values(sample, score_count_, places_);
      score_count_ += objective_.score_count(sample);
    }
  }
  expect(values_.size() == places_.size(), "a score for each term");
  return std::span(batches_).first(pass.size());
}

// `trained_rows` has those of each of the batch's sequences, in the order of its samples.
void Stepper::note_values(const unit::PackedBatch& batch, std::span<const std::vector<int32_t>> trained_rows) {
  const int64_t width = objective_.width();
  for (const int32_t row : trained_rows | std::views::join) {
    const int64_t scored = std::ranges::lower_bound(batch.scored_rows, row) - batch.scored_rows.begin();
    for (int64_t i = 0; i < width; ++i) values_.push_back(value_count_ + scored * width + i);
  }
  value_count_ += std::ssize(batch.scored_rows) * width;
}

std::span<const float> Stepper::references_of(model::Decoder::Batches batches) {
  return reference_ != nullptr ? reference_->score(batches) : decoder_.score(batches, /*adapters=*/false);
}

// Appends the scores of the pass that was last packed.
void Stepper::add_scores(std::span<const float> values, std::vector<double>& scores) const {
  expect(std::ssize(values) == value_count_, "as many outputs as the objective takes");
  const size_t first = scores.size();
  scores.resize(first + score_count_);
  for (size_t i = 0; i < places_.size(); ++i) scores[first + places_[i]] += values[values_[i]];
}

}  // namespace shardtune::step
