#include "objective/kto.h"

#include <algorithm>
#include <cmath>

namespace shardtune::objective {

int64_t Kto::prompt_length(const unit::Sequence& sequence) {
  const auto is_trained = [](int32_t label) { return label >= 0; };
  return std::ranges::find_if(sequence.labels.subspan(1), is_trained) - sequence.labels.begin();
}

double Kto::reward(const Scored& scored) const {
  return options_.resolved_beta() * (scored.scores[0] - scored.references[0]);
}

double Kto::loss(const Scored& scored, std::span<double> slopes) const {
  const bool is_desirable = scored.sample[0].targets[0] > 0;
  const double sign = is_desirable ? 1 : -1;
  const double weight = is_desirable ? options_.desirable_weight : options_.undesirable_weight;
  const double beta = options_.resolved_beta();
  const double gain = sign * (reward(scored) - beta * std::max(scored.step.baseline, 0.0));
  const double cost = 1 / (1 + std::exp(gain));
  slopes[0] = -weight * sign * beta * cost * (1 - cost);
  return weight * cost;
}

std::vector<unit::OwnedSequence> Kto::baseline_sequences(std::span<const unit::Sample> step) const {
  std::vector<unit::OwnedSequence> mismatched;
  for (size_t i = 0; step.size() > 1 && i < step.size(); ++i) {
    const unit::Sequence& own = step[i][0];
    const unit::Sequence& other = step[(i + step.size() - 1) % step.size()][0];
    const int64_t prompt = prompt_length(own);
    const int64_t start = prompt_length(other);
    const int64_t count = std::clamp<int64_t>(options_.max_length - prompt, 0, std::ssize(other.ids) - start);
    unit::OwnedSequence& text =
        mismatched.emplace_back(unit::OwnedSequence::of(own.ids.first(prompt), other.ids.subspan(start, count)));
    std::ranges::copy(other.labels.subspan(start, count), text.labels.begin() + prompt);
  }
  return mismatched;
}

Figures Kto::figures(const Scored& scored) const {
  return {.kl = std::max(scored.step.baseline, 0.0) / scored.step.count};
}

}  // namespace shardtune::objective
