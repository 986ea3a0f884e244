#include "step/stepper.h"

#include <cmath>

#include "base/quantity.h"
#include "step/adamw.h"
#include "step/deal.h"

namespace shardtune::step {

Stepper::Stepper(model::Decoder& decoder, shard::ShardedStore& store, const Objective& objective, ops::Kernels& kernels,
                 comm::Group& group, int64_t micro_batch_tokens)
    : decoder_(decoder),
      store_(store),
      objective_(objective),
      kernels_(kernels),
      group_(group),
      micro_batch_tokens_(micro_batch_tokens),
      batches_(decoder.options().micro_batches) {}

Totals Stepper::compute(std::span<const unit::Sample> samples) {
  store_.drop_gradients();
  Totals totals = run(samples, /*backward=*/true, {});
  totals.grad_norm = store_.gradient_norm();
  return totals;
}

void Stepper::commit(const Totals& computed, const OptimizerOptions& optimizer, int64_t step, double rate) {
  if (!std::isfinite(computed.loss) || !std::isfinite(computed.grad_norm)) {
    throw RunError("step {}: the {} is not finite, so the step was not applied; {}", step,
                   std::isfinite(computed.loss) ? "gradient" : "loss",
                   step == 1 ? "check the model's weights for NaN or infinity" : "lower optimizer.lr");
  }
  apply_adamw(optimizer, step, rate, computed.grad_norm, kernels_, store_);
}

Totals Stepper::evaluate(std::span<const unit::Sample> samples,
                         const std::function<void(int64_t, int64_t)>& on_progress) {
  return run(samples, /*backward=*/false, on_progress);
}

Totals Stepper::run(std::span<const unit::Sample> samples, bool backward,
                    const std::function<void(int64_t, int64_t)>& on_progress) {
  Totals totals{.samples = std::ssize(samples)};
  double count = 0;
  std::vector<int64_t> lengths(samples.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    count += objective_.count(samples[i]);
    for (const unit::Sequence& sequence : samples[i]) {
      totals.tokens += std::ssize(sequence.ids);
      totals.trained_tokens += sequence.trained_tokens();
      lengths[i] += sequence.useful_length();
    }
  }
  const std::vector<Hand> hands = deal(lengths, group_.size(), micro_batch_tokens_)[group_.rank()];

  double sum = 0;
  const int64_t passes = ceil_div(std::ssize(hands), std::ssize(batches_));
  for (int64_t pass = 0; pass < passes; ++pass) {
    const int64_t first = pass * std::ssize(hands) / passes;
    const std::span batches = std::span(batches_).first((pass + 1) * std::ssize(hands) / passes - first);
    pass_samples_.clear();
    for (size_t i = 0; i < batches.size(); ++i) {
      batches[i].clear();
      for (const int64_t sample : hands[first + i]) {
        pass_samples_.push_back(&samples[sample]);
        for (const unit::Sequence& sequence : samples[sample]) batches[i].add(sequence);
      }
    }

    const std::span<const float> log_probs = backward ? decoder_.forward(batches) : decoder_.score(batches);
    token_weights_.resize(log_probs.size());
    sum += objective_.weigh(pass_samples_, log_probs, token_weights_);
    if (backward) {
      for (float& weight : token_weights_) weight = static_cast<float>(weight / count);
      decoder_.backward(token_weights_);
    }
    if (on_progress) on_progress(pass + 1, passes);
  }

  for (const double part : group_.gather(sum)) totals.loss += part;
  totals.loss /= count;
  return totals;
}

}  // namespace shardtune::step
