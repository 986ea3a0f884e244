#include "data/store/hold_out.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "base/log.h"
#include "base/wrap.h"
#include "data/store/sample_order.h"

namespace shardtune::data {
namespace {

struct Groups {
  std::unordered_set<uint64_t> keys;
  int64_t samples = 0;
};

// Takes the groups of the first samples in a random order, but none that would miss `wanted` by more than leaving it
// out. Only some of those samples are looked at, so that memory goes by the size of the part that is held out.
Groups choose_groups(const Dataset& set, uint64_t Kin::* key, int64_t wanted, RandomStream random) {
  const int64_t count = set.size();
  std::vector<uint64_t> candidates(std::min(count, 2 * wanted + 1000));
  for (int64_t index = 0; index < count; ++index) {
    const int64_t place = permuted_index(index, count, random);
    if (place < std::ssize(candidates)) candidates[place] = set.kin(index).*key;
  }
  std::unordered_map<uint64_t, int64_t> sizes;
  for (const uint64_t group : candidates) sizes[group] = 0;
  for (int64_t index = 0; index < count; ++index) {
    if (const auto group = sizes.find(set.kin(index).*key); group != sizes.end()) ++group->second;
  }
  Groups held;
  for (const uint64_t group : candidates) {
    const int64_t size = sizes.at(group);
    if (size <= 2 * (wanted - held.samples) - 1 && held.samples + size < count && held.keys.insert(group).second)
      held.samples += size;
  }
  if (held.samples > 0) return held;
  const uint64_t smallest = std::ranges::min(candidates, {}, [&](uint64_t group) { return sizes.at(group); });
  return {{smallest}, sizes.at(smallest)};
}

}  // namespace

std::function<bool(int64_t)> choose_held_out(const Dataset& set, const DataOptions& options, uint64_t seed) {
  const int64_t count = set.size();
  if (count < 2) return nullptr;
  const int64_t wanted =
      std::clamp<int64_t>(std::llround(options.validation_fraction * static_cast<double>(count)), 1, count - 1);
  const RandomStream random = RandomStream(seed).at("validation split");
  const auto singly = [=](int64_t index) { return permuted_index(index, count, random) < wanted; };
  if (options.holds_out_singly) return singly;
  uint64_t Kin::* key = &Kin::opening;
  Groups held = choose_groups(set, key, wanted, random);
  const auto miss = [&](const Groups& groups) {
    return groups.samples == count
               ? HUGE_VAL
               : std::abs(std::log2(static_cast<double>(groups.samples) / static_cast<double>(wanted)));
  };
  if (miss(held) > 1) {
    if (Groups finer = choose_groups(set, &Kin::family, wanted, random); miss(finer) < miss(held)) {
      log::summary("many samples open alike, so some that are held out share their first prompt with training");
      key = &Kin::family;
      held = std::move(finer);
    }
  }
  if (held.samples == count) {
    if (!options.parent.empty() || set.row_counts().split > 0) return nullptr;
    log::summary("all samples have the same prompt, so those that are held out share it with training");
    return singly;
  }
  return [set, key, keys = std::move(held.keys)](int64_t index) { return keys.contains(set.kin(index).*key); };
}

}  // namespace shardtune::data
