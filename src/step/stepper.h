#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "comm/group.h"
#include "model/decoder.h"
#include "objective/objective.h"
#include "optim/options.h"
#include "shard/sharded_store.h"
#include "step/balancing.h"
#include "step/late_sum.h"
#include "step/partition.h"

// One optimizer step on all ranks: partition the samples, forward, backward, reduce, clip and update.
namespace shardtune::step {

// Over all ranks, and the same on each.
struct Totals {
  double loss = 0;
  double grad_norm = 0;  // Before clipping. Only from `compute`.
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
};

// What the model makes of a set of samples. The same on every rank.
struct Evaluation {
  Totals totals;
  std::vector<double> scores;  // For each sequence in turn, its trained tokens' log-probability or a head's outputs.
  std::vector<double> references;  // Likewise, or none.
  std::vector<double> losses;      // Each sample's, per unit of its count.
};

// Runs samples through a sharded model. Every rank passes all the samples, and works on its share of them. Where an
// objective needs references that the samples lack, they come from a second model, or else from this one with its
// adapters off.
class Stepper {
 public:
  // The decoder must have room for what `batching` makes of each step, and take branches if there is any `sharing`.
  Stepper(model::Decoder& decoder, shard::ShardedStore& store, const objective::Objective& objective,
          ops::Kernels& kernels, comm::Group& group, const Batching& batching, const Sharing& sharing = {});

  // `reference` must have as much room as the decoder, and outlive this.
  void refer_to(model::Decoder& reference) { reference_ = &reference; }

  // Hears after each pass how many of how many are done. If it throws on every rank, the work is dropped cleanly.
  using PassListener = std::function<void(int64_t done, int64_t passes)>;

  // A step up to its commit: forward, backward, reduce, norm. Changes no weight, so it can be dropped and redone.
  Totals compute(std::span<const unit::Sample> samples, const PassListener& on_progress = {});

  // With what the objective divides the sum over these samples by.
  objective::StepSize count(std::span<const unit::Sample> samples) const;

  // Like `compute` for some of the samples of the `whole` step, or none. The losses and gradients of all its parts add
  // up to the step's. Takes no norm.
  Totals compute_part(std::span<const unit::Sample> samples, std::span<const unit::Sample> whole,
                      const PassListener& on_progress = {});

  // With exact batching a part is whole micro-batches. The first gives the rows of each of the step's, of which there
  // is at least one. The second takes the place of `compute_part`, and its losses add up to the same bits in any order.
  bool is_exact() const { return batching_.exact; }
  std::vector<int64_t> micro_batch_rows(std::span<const unit::Sample> whole) const;
  Totals compute_micro_batches(std::span<const unit::Sample> whole, std::span<const int64_t> chosen,
                               const PassListener& on_progress = {});

  // Of the samples that were last computed, if the model has experts; and if its weight is above 0, the balancing loss
  // of their step, before that weight.
  const std::optional<LoadSummary>& expert_load() const { return expert_load_; }
  std::optional<double> balancing_loss() const { return balances() ? std::optional(balance_.loss) : std::nullopt; }

  // Of the samples that were last computed, if the objective has any.
  const std::optional<objective::Figures>& figures() const { return figures_; }

  // Of the samples that were last computed, if prefixes are shared: how many rows that saved, over all ranks.
  std::optional<int64_t> shared_tokens() const { return sharing_ ? std::optional(shared_tokens_) : std::nullopt; }

  // Applies the gradients of the last `compute`. If they or its loss are not finite, throws and changes nothing.
  void commit(const Totals& computed, const optim::OptimizerOptions& optimizer, int64_t step, double rate);

  // Both run forward only. The first gives each sample's scores, or its references, and does not ask the objective for
  // a loss. The second has no baseline, which only a step's samples give.
  std::vector<double> score(std::span<const unit::Sample> samples, const PassListener& on_progress = {},
                            bool of_reference = false);
  Evaluation evaluate(std::span<const unit::Sample> samples, const PassListener& on_progress = {});

 private:
  // The samples that need the model.
  struct Work {
    std::vector<unit::Sample> active;
    Forest forest;
  };

  bool is_idle(const unit::Sample& sample) const { return !balances() && objective_.is_idle(sample); }
  Work work_in(std::span<const unit::Sample> samples) const;
  // Both leave the loss for `collect_loss`. The step has so many `micro_batches` in all, which only exact sums ask.
  void run(std::span<const unit::Sample> samples, std::span<const unit::Sample> whole, const PassListener& on_progress);
  void run_passes(const Work& work, std::span<const Pass> passes, std::span<const unit::Sample> whole,
                  int64_t micro_batches, const PassListener& on_progress);
  double measure_baseline(std::span<const unit::Sample> step, const PassListener& on_progress);
  bool balances() const { return decoder_.options().router_weight > 0; }
  void measure_balance(std::span<const unit::Sample> samples, const PassListener& on_progress);
  std::vector<double> count_over_ranks(std::span<const double> counts);
  std::vector<double> sum_over_ranks(std::span<const double> values);
  void run_pass(model::Decoder::Batches batches, const objective::StepSize& size, double loss_scale);
  double weigh(const objective::StepSize& size);
  void settle_pass(const objective::StepSize& size);
  double collect_loss(std::span<const unit::Sample> whole, double share_of_balance);

  bool lacks_references(std::span<const unit::Sample> samples) const;
  model::Decoder::Batches pack(std::span<const unit::Sample> samples, const Forest& forest, const Pass& pass,
                               bool whole = false);
  void note_values(const unit::PackedBatch& batch, std::span<const std::vector<int32_t>> trained_rows);
  std::span<const float> references_of(model::Decoder::Batches batches);
  void add_scores(std::span<const float> values, std::vector<double>& scores) const;

  model::Decoder& decoder_;
  shard::ShardedStore& store_;
  const objective::Objective& objective_;
  ops::Kernels& kernels_;
  comm::Group& group_;
  Batching batching_;
  Sharing sharing_;
  model::Decoder* reference_ = nullptr;

  std::vector<unit::PackedBatch> batches_;
  std::vector<const unit::Sample*> pass_samples_;
  // For each of the terms of the pass's scores, which of the decoder's values it is, and which score it adds to. The
  // value of a shared row is a term of several.
  std::vector<int64_t> values_;
  std::vector<int64_t> places_;
  int64_t value_count_ = 0;
  int64_t score_count_ = 0;
  std::vector<double> scores_;
  std::vector<double> references_;
  std::vector<double> slopes_;
  std::vector<float> token_weights_;
  double loss_sum_ = 0;
  int64_t shared_tokens_ = 0;
  LateSum late_loss_;
  std::optional<objective::Figures> figures_;
  // With exact batching, each pass's loss, divided by the step's count, and its figures move on to these.
  double settled_loss_ = 0;
  objective::Figures settled_figures_;
  Balance balance_;
  std::optional<LoadSummary> expert_load_;
};

}  // namespace shardtune::step
