#include "ops/tuned/vector_instructions.h"

#include <fmt/ranges.h>
#include <hwy/targets.h>

#include <algorithm>
#include <vector>

#include "base/environment.h"
#include "base/error.h"

namespace shardtune::ops::tuned {
namespace {

std::string_view choose() {
  const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  std::vector<std::string_view> names(targets.size());
  std::ranges::transform(targets, names.begin(), hwy::TargetName);
  const std::optional<std::string> wanted = environment_variable("SHARDTUNE_VECTORS");
  if (!wanted) return names.front();
  const auto found = std::ranges::find(names, *wanted);
  if (found == names.end()) {
    throw InputError(
        "SHARDTUNE_VECTORS is \"{}\", which names no instruction set of this CPU; unset it, or use one of {}", *wanted,
        fmt::join(names, ", "));
  }
  // Better targets have lower bits.
  hwy::DisableTargets(targets[found - names.begin()] - 1);
  return *found;
}

}  // namespace

std::string_view vector_instructions() {
  static const std::string_view chosen = choose();
  return chosen;
}

}  // namespace shardtune::ops::tuned
