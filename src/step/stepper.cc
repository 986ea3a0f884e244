#include "step/stepper.h"

#include <cmath>

#include "step/optimizer.h"

namespace shardtune::step {

Stepper::Stepper(model::Decoder& decoder, shard::ShardedStore& store, const Objective& objective, ops::Kernels& kernels,
                 comm::Group& group, const Batching& batching)
    : decoder_(decoder),
      store_(store),
      objective_(objective),
      kernels_(kernels),
      group_(group),
      batching_(batching),
      late_loss_(kernels) {}

Totals Stepper::compute(std::span<const unit::Sample> samples, const PassListener& on_progress) {
  const double step_count = count(samples);
  Totals totals = run(samples, step_count, /*backward=*/true, on_progress);
  // In this order, one wait for the device serves both.
  totals.grad_norm = store_.gradient_norm();
  totals.loss = collect_loss(step_count);
  return totals;
}

double Stepper::count(std::span<const unit::Sample> samples) const {
  double sum = 0;
  for (const unit::Sample& sample : samples) sum += objective_.count(sample);
  return sum;
}

Totals Stepper::compute_part(std::span<const unit::Sample> samples, double step_count,
                             const PassListener& on_progress) {
  Totals totals = run(samples, step_count, /*backward=*/true, on_progress);
  totals.loss = collect_loss(step_count);
  return totals;
}

void Stepper::commit(const Totals& computed, const OptimizerOptions& optimizer, int64_t step, double rate) {
  if (!std::isfinite(computed.loss) || !std::isfinite(computed.grad_norm)) {
    throw RunError(
        "step {}: the {} is not finite, so the step was not applied; {}", step,
        std::isfinite(computed.loss) ? "gradient" : "loss",
        step == 1 ? "check the model's weights for NaN or infinity" : "lower optimizer.lr, and choose a new output");
  }
  apply_optimizer(optimizer, step, rate, computed.grad_norm, kernels_, store_);
}

Totals Stepper::evaluate(std::span<const unit::Sample> samples, const PassListener& on_progress) {
  const double step_count = count(samples);
  Totals totals = run(samples, step_count, /*backward=*/false, on_progress);
  totals.loss = collect_loss(step_count);
  return totals;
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

  loss_sum_ = 0;
  late_loss_.clear();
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
    run_pass(batches, backward, loss_scale);
    if (on_progress) on_progress(++done, std::ssize(passes));
  }
  return totals;
}

void Stepper::run_pass(model::Decoder::Batches batches, bool backward, double loss_scale) {
  if (backward && objective_.is_linear()) {
    const ops::Matrix log_probs = decoder_.start_forward(batches);
    zeros_.resize(log_probs.size());
    token_weights_.resize(log_probs.size());
    objective_.weigh(pass_samples_, zeros_, token_weights_);
    late_loss_.add(log_probs, token_weights_);
  } else {
    const std::span<const float> log_probs = backward ? decoder_.forward(batches) : decoder_.score(batches);
    token_weights_.resize(log_probs.size());
    loss_sum_ += objective_.weigh(pass_samples_, log_probs, token_weights_);
  }
  if (!backward) return;
  for (float& weight : token_weights_) weight = static_cast<float>(weight * loss_scale);
  decoder_.backward(token_weights_);
}

double Stepper::collect_loss(double step_count) {
  double loss = 0;
  for (const double part : group_.gather(loss_sum_ - late_loss_.value())) loss += part;
  return loss / step_count;
}

}  // namespace shardtune::step
