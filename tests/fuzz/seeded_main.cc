// A target as a quick property test: the same few thousand changes to its seeds on every run.
#include <fmt/format.h>

#include <exception>

#include "fuzz/target.h"

int main() {
  using namespace shardtune::fuzz;
  constexpr uint64_t kTrials = 6000;
  std::string input;
  try {
    const std::vector<std::string> starts = seeds();
    uint64_t accepted = 0;
    for (uint64_t trial = 0; trial < kTrials; ++trial) {
      input = starts[trial % starts.size()];
      for (uint64_t change = 0; change < trial / starts.size() % 3 + 1; ++change)
        input = mutated(input, 3 * trial + change);
      accepted += accepts(input) ? 1 : 0;
    }
    fmt::print("{} of {} inputs were accepted\n", accepted, kTrials);
    // Otherwise the changes no longer reach both the properties and the refusals.
    return accepted > kTrials / 100 && accepted < kTrials ? 0 : 1;
  } catch (const std::exception& error) {
    fmt::print("{}\non the input {:?}\n", error.what(), input);
    return 1;
  }
}
