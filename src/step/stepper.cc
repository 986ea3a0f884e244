#include "step/stepper.h"

#include <cmath>

#include "step/adamw.h"

namespace shardtune::step {

Stepper::Stepper(model::Decoder& decoder, shard::ShardedStore& store, const Objective& objective, ops::Kernels& kernels,
                 comm::Group& group, const Batching& batching)
    : decoder_(decoder), store_(store), objective_(objective), kernels_(kernels), group_(group), batching_(batching) {}

Totals Stepper::compute(std::span<const unit::Sample> samples, const PassListener& on_progress) {
  Totals totals = compute_part(samples, count(samples), on_progress);
  totals.grad_norm = store_.gradient_norm();
  return totals;
}

double Stepper::count(std::span<const unit::Sample> samples) const {
  double sum = 0;
  for (const unit::Sample& sample : samples) sum += objective_.count(sample);
  return sum;
}

Totals Stepper::compute_part(std::span<const unit::Sample> samples, double step_count,
                             const PassListener& on_progress) {
  return run(samples, step_count, /*backward=*/true, on_progress);
}

void Stepper::commit(const Totals& computed, const OptimizerOptions& optimizer, int64_t step, double rate) {
  if (!std::isfinite(computed.loss) || !std::isfinite(computed.grad_norm)) {
    throw RunError(
        "step {}: the {} is not finite, so the step was not applied; {}", step,
        std::isfinite(computed.loss) ? "gradient" : "loss",
        step == 1 ? "check the model's weights for NaN or infinity" : "lower optimizer.lr, and choose a new output");
  }
  apply_adamw(optimizer, step, rate, computed.grad_norm, kernels_, store_);
}

Totals Stepper::evaluate(std::span<const unit::Sample> samples, const PassListener& on_progress) {
  return run(samples, count(samples), /*backward=*/false, on_progress);
}

Totals Stepper::run(std::span<const unit::Sample> samples, double step_count, bool backward,
                    const PassListener& on_progress) {
  Totals totals{.samples = std::ssize(samples)};
  std::vector<int64_t> lengths(samples.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    for (const unit::Sequence& sequence : samples[i]) {
      totals.tokens += std::ssize(sequence.ids);
      totals.trained_tokens += sequence.trained_tokens();
      lengths[i] += sequence.useful_length();
    }
  }
  // Validation fills whatever room the steps needed.
  const model::DecoderOptions& room = decoder_.options();
  const Batching batching =
      backward ? batching_ : Batching{room.micro_batch_tokens, room.pass_tokens / room.micro_batch_tokens};
  const std::vector<Pass> passes = std::move(deal(lengths, group_.size(), batching)[group_.rank()]);
  const double loss_scale = backward ? store_.begin_step(step_count) : 1;

  double sum = 0;
  for (int64_t done = 0; const Pass& pass : passes) {
    if (batches_.size() < pass.size()) batches_.resize(pass.size());
    const std::span batches = std::span(batches_).first(pass.size());
    pass_samples_.clear();
    for (size_t i = 0; i < batches.size(); ++i) {
      batches[i].clear();
      for (const int64_t sample : pass[i]) {
        pass_samples_.push_back(&samples[sample]);
        for (const unit::Sequence& sequence : samples[sample]) batches[i].add(sequence);
      }
    }

    if (backward && &pass == &passes.back()) store_.expect_last_pass();
    const std::span<const float> log_probs = backward ? decoder_.forward(batches) : decoder_.score(batches);
    token_weights_.resize(log_probs.size());
    sum += objective_.weigh(pass_samples_, log_probs, token_weights_);
    if (backward) {
      for (float& weight : token_weights_) weight = static_cast<float>(weight * loss_scale);
      decoder_.backward(token_weights_);
    }
    if (on_progress) on_progress(++done, std::ssize(passes));
  }

  for (const double part : group_.gather(sum)) totals.loss += part;
  totals.loss /= step_count;
  return totals;
}

}  // namespace shardtune::step
