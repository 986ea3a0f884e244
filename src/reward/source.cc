#include "reward/source.h"

#include <algorithm>
#include <cmath>

namespace shardtune::reward {
namespace {

// Beyond this, the squares in a group's standard deviation would leave fp32.
constexpr double kLargestReward = 1e18;

}  // namespace

PromptGroup::PromptGroup(data::Prompt asked, std::vector<Completion> written, const TrainerState& when, size_t rewards)
    : prompt(std::move(asked)),
      completions(std::move(written)),
      state(when),
      values_(completions.size(), std::vector<std::optional<double>>(rewards)),
      notes_(completions.size()) {}

void PromptGroup::set(const Slot& slot, size_t completion, std::optional<double> value) {
  if (value && (!std::isfinite(*value) || std::abs(*value) > kLargestReward)) {
    fail(slot.name, fmt::format("gave {}", std::isnan(*value) ? "NaN" : fmt::to_string(*value)),
         fmt::format("have it give a finite number of an ordinary size, or {} to decline a completion",
                     slot.entry.kind == Entry::Kind::kCommand ? "null" : "None"));
  }
  const std::scoped_lock lock(mutex_);
  values_[completion][slot.index] = value;
}

void PromptGroup::note(size_t completion, const std::string& name, const Json& value) {
  const std::scoped_lock lock(mutex_);
  notes_[completion][name] = value;
}

void PromptGroup::log(const std::string& name, double value) {
  const std::scoped_lock lock(mutex_);
  logged_.emplace(name, value);
}

void PromptGroup::withhold(size_t completion, const std::string& why) {
  const std::scoped_lock lock(mutex_);
  withheld_[completion] = why;
}

void PromptGroup::fail(std::string_view reward, std::string_view cause, std::string_view fix) const {
  throw Failed("{}: the reward '{}' {}; {}", prompt.place, reward, cause, fix);
}

std::vector<Score> PromptGroup::scores(std::span<const double> weights) const {
  std::vector<Score> all(completions.size());
  for (size_t i = 0; i < all.size(); ++i) {
    Score& score = all[i];
    score.values = values_[i];
    for (const auto& [name, value] : notes_[i]) score.notes[name] = value;
    if (withheld_.contains(i)) continue;
    for (size_t reward = 0; const std::optional<double>& value : score.values) {
      const double weight = weights[reward++];
      if (value) score.total = score.total.value_or(0) + weight * *value;
    }
  }
  return all;
}

bool Patience::lasts() {
  const Clock::time_point now = Clock::now();
  used_ += std::min<Clock::duration>(now - std::exchange(asked_at_, now), std::chrono::milliseconds(500));
  return used_ < whole_ && !ending_.stop_requested();
}

std::string json_line(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n"; }

}  // namespace shardtune::reward
