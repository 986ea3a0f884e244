#include "plan/workload.h"

#include <algorithm>
#include <set>

#include "base/quantity.h"
#include "eval/answers.h"
#include "plan/engine.h"

namespace shardtune::planning {
namespace {

// A longer run is planned from its start, with room for the worst step that its samples could make.
constexpr int64_t kMostSamplesPartitioned = 20'000;

}  // namespace

Workload::Workload(const TrainingInputs& inputs, int ranks)
    : ranks_(ranks),
      sequences_(inputs.data.train.sequences_per_sample()),
      longest_sample_(inputs.data.train.longest_sample()) {
  if (const std::optional<data::Dataset>& validation = inputs.data.validation) {
    longest_sample_ = std::max(longest_sample_, validation->longest_sample());
    answers_ = eval::answer_room(*validation, inputs.training.eval, ranks);
  }
  for (int64_t given = 0; std::ssize(steps_) < inputs.training.length.steps && given < kMostSamplesPartitioned;
       given += std::ssize(steps_.back().lengths)) {
    Step& step = steps_.emplace_back();
    for (const int64_t index : inputs.order.samples(std::ssize(steps_))) {
      int64_t& length = step.lengths.emplace_back();
      int64_t& trained = step.trained.emplace_back();
      for (const unit::Sequence& sequence : sample_at(inputs.data.train, index)) {
        length += sequence.useful_length(/*whole=*/inputs.training.objective.router_weight > 0);
        trained += sequence.trained_tokens();
      }
    }
  }
  is_exact_ = std::ssize(steps_) == inputs.training.length.steps && !inputs.training.fault_tolerance.is_replica();
}

Workload::Workload(const Training& training, int ranks)
    : ranks_(ranks),
      longest_sample_(training.data.length_limit()),
      answers_(eval::answer_room(training.data.length_limit(), training.eval)) {
  if (training.objective.is_preference() || training.data.format == data::Format::kPreference) sequences_ = 2;
  longest_sample_ *= sequences_;
  const std::vector lengths(training.length.batch, longest_sample_);
  steps_.push_back({lengths, lengths});
}

Workload Workload::cut_at(int64_t length) const {
  Workload cut = *this;
  cut.demands_.clear();
  cut.longest_sample_ = std::min(longest_sample_, length * sequences_);
  for (Step& step : cut.steps_) {
    for (int64_t& tokens : step.lengths) tokens = std::min(tokens, cut.longest_sample_);
    for (int64_t& tokens : step.trained) tokens = std::min(tokens, cut.longest_sample_);
  }
  return cut;
}

const Demand& Workload::demand(const step::Batching& batching) const {
  const std::pair key{batching.micro_batch_tokens, batching.micro_batches};
  if (!demands_.contains(key)) demands_[key] = partition_all(batching);
  return demands_[key];
}

Demand Workload::partition_all(const step::Batching& batching) const {
  // Validation must have room for its longest sample too.
  Demand demand{.micro_batch_tokens = longest_sample_, .pass_tokens = longest_sample_, .answers = answers_};
  const double share = 1.0 / static_cast<double>(steps_.size());
  std::set<int64_t> sizes;
  for (const Step& step : steps_) {
    const std::vector<std::vector<step::Pass>> by_rank = step::partition(step.lengths, ranks_, batching);
    demand.passes += share * static_cast<double>(by_rank[0].size());
    for (size_t pass = 0; pass < by_rank[0].size(); ++pass) {
      int64_t busiest = 0;
      for (const std::vector<step::Pass>& passes : by_rank) {
        int64_t tokens = 0;
        int64_t trained = 0;
        for (const step::MicroBatch& micro_batch : passes[pass]) {
          const int64_t before = tokens;
          for (const int64_t sample : micro_batch) {
            tokens += step.lengths[sample];
            trained += step.trained[sample];
          }
          demand.micro_batch_tokens = std::max(demand.micro_batch_tokens, tokens - before);
          if (&passes == &by_rank.front()) sizes.insert(tokens - before);
        }
        busiest = std::max(busiest, tokens);
        demand.trained_tokens = std::max(demand.trained_tokens, trained);
      }
      demand.pass_tokens = std::max(demand.pass_tokens, busiest);
      demand.tokens += share * static_cast<double>(busiest);
      demand.micro_batches += share * static_cast<double>(by_rank[0][pass].size());
    }
  }
  demand.sizes = std::ssize(sizes);
  if (is_exact_) return demand;

  const int64_t batch = std::ssize(steps_.front().lengths);
  demand.micro_batch_tokens = std::clamp(batching.micro_batch_tokens, longest_sample_, batch * longest_sample_);
  demand.pass_tokens = std::min(demand.micro_batch_tokens * batching.micro_batches, batch * longest_sample_);
  demand.trained_tokens = demand.pass_tokens;
  return demand;
}

}  // namespace shardtune::planning
