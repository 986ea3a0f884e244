#include "text/jinja/budget.h"

#include <limits>

#include "text/jinja/error.h"

namespace shardtune::text::jinja {
namespace {

// Enough for a template that is quadratic in 3,000 messages.
constexpr int64_t kTurns = 10'000'000 / kBudgetDivisor;
constexpr int64_t kWork = (int64_t{2} << 30) / kBudgetDivisor;  // In bytes.
constexpr int64_t kBytesPerItem = 16;
constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

thread_local int64_t turns_left = kUnlimited;
thread_local int64_t work_left = kUnlimited;

}  // namespace

Budget::Budget() {
  turns_left = kTurns;
  work_left = kWork;
}

Budget::~Budget() { turns_left = work_left = kUnlimited; }

void spend_turn() {
  if (--turns_left < 0) fail("the template is still running after ten million turns of loops and macros");
}

void spend_items(size_t items) { spend_bytes(items * kBytesPerItem); }

void spend_bytes(size_t bytes) {
  work_left -= static_cast<int64_t>(bytes);
  if (work_left < 0) fail("the template is still running after going through 2 GiB of texts and lists");
}

}  // namespace shardtune::text::jinja
